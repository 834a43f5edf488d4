"""The tables of an evaluation: every score, and the two comparisons of Xiang et al."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from infra.storage import Location
from infra.tables import write_table
from tasks.runner import Run

Rows = Sequence[dict[str, Any]]
MEASURES = ("psnr_db", "normalised_mae", "ssim")
VARIANT = ("network", "inputs", "ratio")
RECON_COLUMNS = ("scan", "subject", "trained_on", *VARIANT, "method", "region", *MEASURES)
MAP_COLUMNS = ("fold", "map", "method", "samples", "voxel_error", "region_error", "bias", "coverage")


def _comparison(rows: Rows) -> Rows:
    """Means by subject and then over subjects, for each variant and for zero-filling at each ratio."""
    groups: dict[tuple[Any, ...], dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(rows, key=lambda row: (row["region"], row["ratio"], row["method"] == "network")):
        variant = (row["network"], row["inputs"]) if row["method"] == "network" else ("zero-filled", "t2")
        groups[row["region"], row["ratio"], *variant][row["subject"]].append(row)
    table = []
    for key, subjects in groups.items():
        means = {name: {label: fmean(row[name] for row in own) for label, own in subjects.items()} for name in MEASURES}
        baseline = groups[*key[:2], "zero-filled", "t2"]
        gain = fmean(
            value - fmean(row["psnr_db"] for row in baseline[label]) for label, value in means["psnr_db"].items()
        )
        table.append(
            dict(zip(("region", "ratio", "network", "inputs"), key, strict=True))
            | {"subjects": len(subjects), "gain_db": gain}
            | {name: fmean(values.values()) for name, values in means.items()}
        )
    return table


def write_recon_tables(run: Run, out: Location, rows: Rows, first: dict[str, Any]) -> None:
    """`first` is the variant that the others are compared with."""
    comparisons = {
        "table-inputs.tsv": ("Input settings (the paper's table 1)", ("network", "ratio")),
        "table-networks.tsv": ("Networks and ratios (the paper's table 2)", ("inputs",)),
    }
    for name, (title, fixed) in comparisons.items():
        if table := _comparison([row for row in rows if all(row[key] == first[key] for key in fixed)]):
            write_table(out / name, list(table[0]), table)
            run.exhibit(title, out / name)
    write_table(out / "scores-recon.tsv", RECON_COLUMNS, rows)
    run.exhibit("Scores by scan", out / "scores-recon.tsv")


def write_map_table(run: Run, out: Location, rows: Rows) -> None:
    write_table(out / "scores-mapping.tsv", [name for name in MAP_COLUMNS if name in rows[0]], rows)
    run.exhibit("Errors of the maps, in tissue under 150 ms", out / "scores-mapping.tsv")
