"""Which raw scans of a cohort to work on, each with its T1w if it has one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from models.raw.patterns import Pattern
from tasks.cohort import pairing
from tasks.cohort.pairing import Pair
from tasks.cohort.scans import Exam, Scan
from tasks.runner.items import Item, Rejection
from tasks.runner.listing import item_per_scan


@dataclass(frozen=True)
class Undersampling:
    """The lines to keep of a full scan. Its 24 central ones stand for the calibration scan."""

    pattern: Pattern
    ratio: float


@dataclass(frozen=True)
class RawJob:
    pair: Pair
    undersampling: Undersampling | None = None


@dataclass(frozen=True)
class Case:
    """A full scan to be scored."""

    pair: Pair
    undersamplings: Sequence[Undersampling]
    subject_key: str


def raw_items(
    stage: str,
    exams: Sequence[Exam],
    only_full: bool,
    prefer: Sequence[str],
    job: Callable[[Pair], Any],
    settings: str,
) -> list[Item[Any] | Rejection]:
    """Return an item for each full raw scan, or else for each fast one, and for the full one where there is none."""

    def find(exam: Exam) -> list[Scan]:
        full, fast = pairing.raw_scans(exam, fast=False), pairing.raw_scans(exam, fast=True)
        if only_full and fast and not full:
            raise exam.missing(f"{exam.name} has no fully sampled raw T2w")
        return pairing.preferred(full if only_full else fast or full, prefer)

    def make(exam: Exam, name: str, files: list[Scan]) -> Item[Any]:
        pair = pairing.pair(exam, pairing.only(files), prefer, allow_missing_t1=True)
        return Item(name, job(pair), pair.scans, settings=settings)

    return item_per_scan(stage, exams, find, make, "it has no raw T2w (*_T2w.mrd or *_T2w.h5)")
