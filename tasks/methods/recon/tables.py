"""The tables of a reconstruction's evaluation: every score, and the two comparisons of Xiang et al."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from tasks.methods.method import ScoreRows

MEASURES = ("psnr_db", "normalised_mae", "ssim")
TITLES = {
    "table-networks.tsv": "Unseen subjects, by network and ratio",
    "table-inputs.tsv": "Unseen subjects, by the network's inputs",
    "scores-recon.tsv": "Scores by scan",
}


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


def recon_tables(rows: ScoreRows) -> dict[str, ScoreRows]:
    rows = _with_seen_subjects(rows)
    unseen = [row for row in rows if not row["trained_on"]]
    return {
        "table-networks.tsv": _means(_varying(unseen, ("inputs",))),
        "table-inputs.tsv": _means(_varying(unseen, ("network", "ratio"))),
        "scores-recon.tsv": rows,
    }
