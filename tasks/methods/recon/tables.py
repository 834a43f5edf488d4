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


def _means(rows: ScoreRows) -> ScoreRows:
    """Return the means by subject and then over subjects, for each variant and for zero-filling at each ratio."""
    groups: dict[tuple[Any, ...], dict[str, ScoreRows]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(rows, key=lambda row: (row["model"], row["region"], row["ratio"], row["method"] == "network")):
        variant = (row["network"], row["inputs"]) if row["method"] == "network" else ("zero-filled", "t2")
        groups[row["model"], row["region"], row["ratio"], *variant][row["subject"]].append(row)
    table = []
    for (model, region, ratio, network, inputs), subjects in groups.items():
        means = {name: {label: fmean(row[name] for row in own) for label, own in subjects.items()} for name in MEASURES}
        baseline = groups[model, region, ratio, "zero-filled", "t2"]
        gains = [value - fmean(row["psnr_db"] for row in baseline[label]) for label, value in means["psnr_db"].items()]
        table.append(
            {"region": region, "ratio": ratio, "network": network, "inputs": inputs, "subjects": len(subjects)}
            | {"gain_db": fmean(gains)}
            | {name: fmean(values.values()) for name, values in means.items()}
            | {"model": model}
        )
    return table


def _varying(rows: ScoreRows, fixed: tuple[str, ...]) -> ScoreRows:
    """Keep, of each cross-validation, the variants that agree with its first one in the `fixed` columns."""
    first = {row["model"]: row for row in rows if row.get("variant") == 1}
    return [row for row in rows if all(row[name] == first.get(row["model"], row)[name] for name in fixed)]


def _by_size(lesions: ScoreRows) -> ScoreRows:
    """Summarise, for each variant and range of sizes, the lesions that the full scan shows."""
    groups: dict[tuple[Any, ...], ScoreRows] = defaultdict(list)
    for row in lesions:
        if "kept" in row:
            size = bisect_left(SIZE_LIMITS_MM3, row["volume_mm3"])
            groups[row["model"], row["ratio"], row["network"], row["inputs"], size].append(row)
    sizes = [*(f"{low} to {high}" for low, high in pairwise((0, *SIZE_LIMITS_MM3))), f"over {SIZE_LIMITS_MM3[-1]}"]
    table = []
    for (model, ratio, network, inputs, size), members in sorted(groups.items()):
        row = {"volume_mm3": sizes[size], "lesions": len(members)}
        for ending in ("", "_zero_filled"):
            kept = [each[f"kept{ending}"] for each in members]
            row |= {f"median_kept{ending}": median(kept), f"least_kept{ending}": min(kept)}
            row[f"vanished{ending}"] = sum(each < LEAST_KEPT for each in kept)
        table.append(row | {"ratio": ratio, "network": network, "inputs": inputs, "model": model})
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
