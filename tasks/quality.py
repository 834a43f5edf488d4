"""Quality figures, their limits, and the one judgement that every output repeats.

A kind of work declares its figures as the fields of a `Figures` class, each with its `Limit`. The stage judges them
once. The console, `status.tsv`, the sidecars, the Prefect summary and the report only show that judgement.
"""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict

from infra.errors import InputError


@dataclass(frozen=True)
class Limit:
    """One side of the range that sound scans give. A figure with two sides has two limits."""

    meaning: str
    """What a value past the limit suggests, in words that can stand alone."""
    sound: float
    """A typical value of a sound scan. It says on which side the limits lie."""
    doubt: float
    """Past this value the result is written with a doubt."""
    failure: float | None = None
    """Past this value the item fails, and no result is written."""
    advice: str = ""
    """What the user can do about a failure."""

    def concern(self, value: float) -> float:
        """Return 0 for a typical value, 1 at the limit of doubt, and more beyond it."""
        return max(0.0, (value - self.sound) / (self.doubt - self.sound))


class Legend(BaseModel):
    """What a figure measures, and the limits that it was held against."""

    model_config = ConfigDict(frozen=True)

    meaning: str
    limits: list[Limit]

    def is_past(self, value: float) -> bool:
        """Say whether this value gave a doubt."""
        return any(limit.concern(value) > 1 for limit in self.limits)


class Judgement(BaseModel):
    """How a finished item was judged."""

    model_config = ConfigDict(frozen=True)

    doubts: list[str] = []
    concern: float = 0.0
    """The greatest concern of any figure. The report lists the scans in this order."""
    figures: dict[str, float] = {}
    """The figures that have a limit."""
    legends: dict[str, Legend] = {}

    def __add__(self, other: "Judgement") -> "Judgement":
        return Judgement(
            doubts=list(dict.fromkeys(self.doubts + other.doubts)),
            concern=max(self.concern, other.concern),
            figures=self.figures | other.figures,
            legends=self.legends | other.legends,
        )


class Figures(BaseModel):
    """What was measured of one item. Fields are written `Annotated[float | None, Limit(...)]` to be judged."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    doubts: list[str] = []
    """Doubts that no single number expresses, such as a correction that may be wrong."""

    def judge(self, source: object) -> Judgement:
        """Hold every figure against its limits. A failure is an `InputError` that names `source` and each cause."""
        doubts, failures, figures, concern = list(self.doubts), [], {}, 0.0
        legends = {}
        for name, field in type(self).model_fields.items():
            if (value := getattr(self, name)) is None:
                continue
            for limit in (limits := [each for each in field.metadata if isinstance(each, Limit)]):
                legends[name] = Legend(meaning=" ".join((field.description or "").split()), limits=limits)
                figures[name], concern = float(value), max(concern, limit.concern(value))
                finding = f"{limit.meaning} ({name} is {value:.3g}, and the limit is"
                if limit.failure is not None and limit.concern(value) > limit.concern(limit.failure):
                    failures.append(f"{finding} {limit.failure:g})" + f"; {limit.advice}" * bool(limit.advice))
                elif limit.concern(value) > 1:
                    doubts.append(f"{finding} {limit.doubt:g})")
        if failures:
            raise InputError(f"{source}: {'. Also, '.join(failures)}")
        return Judgement(doubts=doubts, concern=concern, figures=figures, legends=legends)

    def for_sidecar(self) -> dict[str, Any]:
        """Return the measured figures as JSON values. The doubts have a key of their own in a sidecar."""
        return self.model_dump(mode="json", exclude_none=True, exclude={"doubts"})
