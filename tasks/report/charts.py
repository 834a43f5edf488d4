"""The geometry of the report's charts. `charts.html` draws them as SVG, since a plotting library is slow to load."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tasks.quality import Legend

BINS = 40
MOST_MARKED = 30
"""A cohort plot marks this many scans singly, those furthest from the median."""


@dataclass(frozen=True)
class Axis:
    """A linear scale that runs between round numbers."""

    ticks: list[float]

    @classmethod
    def over(cls, values: Sequence[float]) -> "Axis":
        low, high = min(values), max(values)
        rough = ((high - low) or abs(high) or 1) / 4
        power = 10 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        first = math.floor(low / step)
        return cls([float(f"{n * step:.12g}") for n in range(first, max(first + 1, math.ceil(high / step)) + 1)])

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


def loss_charts(rows: Sequence[Mapping[str, str]]) -> list[dict[str, Any]]:
    """Return the curves of each phase of a training, on axes of its own."""
    charts = []
    for phase in dict.fromkeys(row["phase"] for row in rows):
        stated = {
            name: [(int(row["step"]), float(row[name])) for row in rows if row["phase"] == phase and row[name] != "n/a"]
            for name in ("loss", "validation_loss")
        }
        lines = {name: [point for point in line if math.isfinite(point[1])] for name, line in stated.items()}
        steps, losses = zip(*lines["loss"], *lines["validation_loss"], strict=True)
        charts.append({"phase": phase, "x": Axis.over(steps), "y": Axis.over(losses), "lines": lines})
    return charts


def cohort_plot(name: str, legend: Legend | None, values: Sequence[tuple[str, float]]) -> dict[str, Any]:
    """Return the histogram of one figure over all scans, with its limits of doubt and its outliers."""
    numbers, limits = sorted(value for _, value in values), [each.doubt for each in legend.limits] if legend else []
    x, median = Axis.over([*numbers, *limits]), numbers[len(numbers) // 2]
    counts = Counter(min(BINS - 1, int(BINS * x.share(value))) for value in numbers)

    def is_past(value: float) -> bool:
        return bool(legend and legend.is_past(value))

    marked = sorted(values, key=lambda each: (not is_past(each[1]), -abs(each[1] - median)))[:MOST_MARKED]
    return {
        "name": name,
        "legend": legend,
        "x": x,
        "y": Axis.over([0, max(4, *counts.values())]),
        "bars": [(index / BINS, 1 / BINS, count) for index, count in counts.items()],
        "limits": limits,
        "marks": [(scan, value, is_past(value)) for scan, value in reversed(marked)],
    }
