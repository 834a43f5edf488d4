"""Turning a cohort into items, such that bad input costs its own scan only."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from infra.errors import InputError, reason
from tasks.cohort import pairing
from tasks.cohort.scans import Exam, Scan
from tasks.runner.items import Item, Job, Rejection


def item_per_scan(
    stage: str,
    exams: Sequence[Exam],
    find: Callable[[Exam], list[Scan]],
    make: Callable[[Exam, str, list[Scan]], Item[Job]],
    if_none: str,
) -> list[Item[Job] | Rejection]:
    """Return an item for each scan that `find` gives, which `make` builds from its exam, its name and its files.

    An exam without such scans is skipped for the reason `if_none`. An `InputError` becomes a rejection.
    """
    entries: list[Item[Job] | Rejection] = []
    for exam in exams:
        try:
            scans = pairing.by_stem(find(exam))
        except InputError as error:
            entries.append(Rejection(stage, exam, exam.name, reason(error)))
            continue
        if not scans:
            status = "failed" if exam.passed_over else "skipped"
            entries.append(Rejection(stage, exam, exam.name, reason(exam.missing(if_none)), status))  # type: ignore[arg-type]
        for name, files in scans.items():
            try:
                item = make(exam, name, files)
                entries.append(replace(item, subject=exam.subject, session=exam.session, doubts=exam.doubts))
            except InputError as error:
                entries.append(Rejection(stage, exam, name, reason(error)))
    return entries
