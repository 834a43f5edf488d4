"""Which T2w scans of a cohort to preprocess, each with its T1w. Other stages ask for them as their items' needs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from infra.records import digest
from tasks.anatomy.quality import both_files
from tasks.anatomy.settings import PreprocessSettings
from tasks.cohort import pairing
from tasks.cohort.pairing import Pair
from tasks.cohort.scans import Exam, Scan, files_of
from tasks.runner import format_1_keys
from tasks.runner.items import Item, Rejection, Selection
from tasks.runner.listing import item_per_scan

if TYPE_CHECKING:
    import numpy as np

    from tasks.anatomy.prepared import ExamDescription

Wanted = Literal["full", "fast", "both", "with truth"]
"""'with truth' is for evaluation: each fast scan that has a full one beside it, or else the full scans."""


@dataclass(frozen=True)
class Preparation:
    """The preprocessing of one T2w scan."""

    pair: Pair
    settings: PreprocessSettings
    full: Scan | None = None
    """The full T2w that a fast scan is to be scored against."""

    def carry_out(self) -> tuple["ExamDescription", dict[str, "np.ndarray"]]:
        """Return the description and the arrays of the prepared exam. One that is past a limit raises an error."""
        from tasks.anatomy.recipe import prepare  # The driver of a run need not load ITK and numba.

        description, arrays = prepare(self.pair, self.settings, self.full)
        description.figures.judge(both_files(self.pair))
        return description, arrays


@dataclass(frozen=True)
class FullExams:
    """Cohorts with full T1w and T2w pairs, to train or to score on."""

    selections: Sequence[Selection]
    preprocess: PreprocessSettings

    def preparations(self, wanted: Wanted = "full") -> list[Item[Preparation] | Rejection]:
        return [entry for each in self.selections for entry in preparations(each.cohort.exams, self.preprocess, wanted)]

    def only(self, subjects: Collection[str]) -> Self:
        """Return the part of these cohorts that has the given subjects."""
        parts = []
        for each in self.selections:
            exams = [exam for exam in each.cohort.exams if exam.subject in subjects]
            parts.append(replace(each, cohort=replace(each.cohort, exams=exams), whole=False))
        return replace(self, selections=parts)


def settings_key(settings: PreprocessSettings) -> str:
    """Return a digest of the choices that change a prepared exam."""
    return digest(settings.model_dump(mode="json", exclude={"prefer"}, exclude_defaults=True))


def _t2_scans(exam: Exam, wanted: Wanted) -> list[Scan]:
    """Return no scans for an exam that is meant for mapping."""
    full, fast = pairing.anatomy(exam, "T2w"), pairing.fast_scans(exam)
    scans = {"full": full, "fast": fast, "both": full + fast, "with truth": full and (fast or full)}[wanted]
    if scans or (pairing.moled_scans(exam) and not full + fast):
        return scans
    if full:
        raise exam.missing(f"{exam.name} has no acq-fast T2w; to under-sample its full T2w, give --retrospective")
    raise exam.missing(f"{exam.name} has no {'full ' * bool(fast)}T2w")


def preparations(
    exams: Sequence[Exam], settings: PreprocessSettings, wanted: Wanted, allow_missing_t1: bool = False
) -> list[Item[Preparation] | Rejection]:
    """Return an item for each wanted T2w scan, named after it."""
    chosen = settings_key(settings)

    def find(exam: Exam) -> list[Scan]:
        return pairing.preferred(_t2_scans(exam, wanted), settings.prefer)

    def make(exam: Exam, name: str, files: list[Scan]) -> Item[Preparation]:
        pair, full = pairing.pair(exam, pairing.only(files), settings.prefer, allow_missing_t1), None
        if wanted == "with truth" and pair.is_fast:
            full = pairing.partner(pair.t2, pairing.anatomy(exam, "T2w"), settings.prefer)
        scans, earlier_key = (
            [*pair.scans, *([full] if full else [])],
            format_1_keys.prepared_exam(files_of(*pair.scans), settings),
        )
        return Item(name, Preparation(pair, settings, full), scans, settings=chosen, format_1_key=earlier_key)

    return item_per_scan("preprocess", exams, find, make, "it has MOLED scans and no T2w")


def after_preparing(entries: Sequence[Item[Preparation] | Rejection]) -> list[Item[Preparation] | Rejection]:
    """Return, for each preparation, an item of a later stage that needs it."""
    return [replace(entry, needs=[entry]) if isinstance(entry, Item) else entry for entry in entries]
