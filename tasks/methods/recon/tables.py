"""The tables of a reconstruction's evaluation: every score and lesion, and their means over unseen subjects."""

from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise
from math import inf
from statistics import fmean, median
from typing import Any

from tasks.methods.method import ScoreRows

MEASURES = ("psnr_db", "normalised_mae", "ssim")
TITLES = {
    "table-networks.tsv": "Unseen subjects, by network and ratio",
    "table-inputs.tsv": "Unseen subjects, by the network's inputs",
    "table-lesions.tsv": "Lesions of unseen subjects, by size: the share of their contrast that is kept",
    "scores-recon.tsv": "Scores by scan",
    "lesions-recon.tsv": "Each lesion, those that keep least of their contrast first",
}
LESION = "one lesion"
"""The region of the rows that each describe a single lesion."""
SMALL_LESION_MM3 = 30
SIZE_LIMITS_MM3 = (10, SMALL_LESION_MM3, 100, 1000)
LEAST_KEPT = 0.25
"""A lesion that keeps less than this share of its contrast counts as vanished."""


def _with_seen_subjects(rows: ScoreRows) -> ScoreRows:
    """A model that was trained on one scan of a subject has seen that subject's other sessions too."""
    seen = {(row["model"], row["subject"]) for row in rows if row["trained_on"]}
    return [row | {"trained_on": (row["model"], row["subject"]) in seen} for row in rows]


def _grouped(rows: ScoreRows, *columns: str) -> dict[tuple[Any, ...], ScoreRows]:
    """Return the rows by their values in some columns, in the order in which those first appear."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return groups


def _mean_over_subjects(rows: ScoreRows, measure: str) -> float:
    return fmean(fmean(row[measure] for row in own) for own in _grouped(rows, "subject").values())


def _means(rows: ScoreRows) -> ScoreRows:
    """Return the means by subject and then over subjects, for each variant and for zero-filling at each ratio."""
    columns, table = ("region", "ratio", "fast_scan", "model"), []
    for (region, ratio, fast_scan, model), members in sorted(_grouped(rows, *columns).items()):
        baseline, results = ([row for row in members if row["method"] == each] for each in ("zero-filled", "network"))
        for (network, inputs), own in (
            {("zero-filled", "t2"): baseline} | _grouped(results, "network", "inputs")
        ).items():
            subjects = {row["subject"] for row in own}
            means = {measure: _mean_over_subjects(own, measure) for measure in MEASURES}
            before = _mean_over_subjects([row for row in baseline if row["subject"] in subjects], "psnr_db")
            table.append(
                {"region": region, "ratio": ratio, "fast_scan": fast_scan, "network": network, "inputs": inputs}
                | {"subjects": len(subjects), "gain_db": means["psnr_db"] - before, **means, "model": model}
            )
    return table


def _varying(rows: ScoreRows, fixed: tuple[str, ...]) -> ScoreRows:
    """Keep, of each cross-validation, the variants that agree with its first one in the `fixed` columns."""
    first = {row["model"]: row for row in rows if row.get("variant") == 1}
    return [row for row in rows if all(row[name] == first.get(row["model"], row)[name] for name in fixed)]


def _by_size(lesions: ScoreRows) -> ScoreRows:
    """Summarise, for each variant and range of sizes, the lesions that the full scan shows."""
    shown = [row | {"size": bisect_left(SIZE_LIMITS_MM3, row["volume_mm3"])} for row in lesions if "kept" in row]
    variant = ("ratio", "fast_scan", "network", "inputs", "model")
    sizes = [*(f"{low} to {high}" for low, high in pairwise((0, *SIZE_LIMITS_MM3))), f"over {SIZE_LIMITS_MM3[-1]}"]
    table = []
    for (*values, size), members in sorted(_grouped(shown, *variant, "size").items()):
        row = {"volume_mm3": sizes[size], "lesions": len(members)}
        for ending in ("", "_zero_filled"):
            kept = [each[f"kept{ending}"] for each in members]
            row |= {f"median_kept{ending}": median(kept), f"least_kept{ending}": min(kept)}
            row[f"vanished{ending}"] = sum(each < LEAST_KEPT for each in kept)
        table.append(row | dict(zip(variant, values, strict=True)))
    return table


def recon_tables(rows: ScoreRows) -> dict[str, ScoreRows]:
    rows = _with_seen_subjects(rows)
    scores, lesions = ([row for row in rows if (row["region"] == LESION) == side] for side in (False, True))
    unseen = [row for row in scores if not row["trained_on"]]
    return {
        "table-networks.tsv": _means(_varying(unseen, ("inputs",))),
        "table-inputs.tsv": _means(_varying(unseen, ("network", "ratio"))),
        "table-lesions.tsv": _by_size([row for row in lesions if not row["trained_on"]]),
        "scores-recon.tsv": scores,
        "lesions-recon.tsv": sorted(lesions, key=lambda row: row.get("kept", inf)),
    }
