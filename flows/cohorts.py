"""The cohorts of a run. Each is listed once, so that the rehearsal and the run see the same files."""

from collections.abc import Sequence
from dataclasses import replace

from flows.config import RunConfig
from infra.storage import Location, locate
from tasks.cohort.discovery import arriving, discover_all
from tasks.cohort.scans import Cohort, Exam
from tasks.runner.items import Selection
from tasks.runner.run import Run
from tasks.runner.status import SETTLE, Row


def _destinations(config: RunConfig, run: Run) -> list[Location]:
    sections = config.simulate, config.evaluate, *config.trainings.values()
    return [run.out, run.work, *(locate(section.out) for section in sections if section and section.out)]


class Cohorts:
    def __init__(self, config: RunConfig, run: Run) -> None:
        self._config, self._run = config, run
        self._selected: dict[tuple[tuple[str, ...], ...], list[Selection]] = {}
        self._waiting: dict[str, Exam] = {}

    def select(self, named: str | Sequence[str] | None, labels: Sequence[str] = ()) -> list[Selection]:
        """Return the chosen subjects of the named cohorts. Both default to the run's."""
        places = [named] if isinstance(named, str) else named or [str(self._config.default_cohort)]
        key = tuple(dict.fromkeys(places)), tuple(labels or self._config.participant_label)
        if key not in self._selected:
            found = zip(key[0], discover_all(*key), strict=True)
            self._selected[key] = [self._admitted(cohort, locate(place), not key[1]) for place, cohort in found]
        return self._selected[key]

    def _admitted(self, cohort: Cohort, place: Location, whole: bool) -> Selection:
        cohort.require_apart(*_destinations(self._config, self._run))
        for exam in cohort.exams:
            self._run.scans[exam.subject] += exam.scans
        for scan in next((exam.scans for exam in cohort.exams if exam.scans), []):
            self._run.engines.require_shared(scan.location)
        young = arriving(cohort, self._config.settle_minutes) if self._config.settle_minutes else set()
        self._waiting |= {exam.name: exam for exam in cohort.exams if exam.subject in young}
        settled = [exam for exam in cohort.exams if exam.subject not in young]
        return Selection(replace(cohort, exams=settled), place, whole, frozenset(young))

    def waiting_rows(self) -> list[Row]:
        """Return a row for each exam that is left for a later run."""
        why = f"it has a file younger than {self._config.settle_minutes:g} minutes"
        return [Row(exam.subject, exam.session, SETTLE, "skipped", why, exam.name) for exam in self._waiting.values()]
