"""The tables of an evaluation on raw scans."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from tasks.methods.method import ScoreRows

TITLES = {
    "table-raw.tsv": "Reconstruction from raw k-space: means over the scans",
    "scores-raw.tsv": "Reconstruction from raw k-space: each scan",
}
_GROUP = ("trained_on", "model", "pattern", "nominal_ratio", "region", "method")
_AVERAGED = ("ratio", "ratio_with_calibration", "psnr_db", "ssim", "normalised_mae", "coverage")


def raw_tables(rows: ScoreRows) -> dict[str, ScoreRows]:
    """Scans that a model was trained on are never averaged with unseen ones, and come after them."""
    groups: dict[tuple[Any, ...], ScoreRows] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["trained_on"]):
        groups[tuple(row[name] for name in _GROUP)].append(row)
    means = [
        dict(zip(_GROUP, group, strict=True))
        | {"scans": len(alike)}
        | {name: fmean(row[name] for row in alike) for name in _AVERAGED if name in alike[0]}
        for group, alike in groups.items()
    ]
    return dict(zip(TITLES, (means, rows), strict=True))
