"""A folder of DICOM files into a cohort: each patient is a subject, and each study a session."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from infra.dicom.series import Patient, Series, read_folder
from infra.errors import InputError, reason
from infra.ownership import OwnedFolder
from infra.records import digest
from infra.storage import Location
from tasks.cohort.scans import Exam
from tasks.importing.dicom_roles import Role, Verdict, is_named, judge_study
from tasks.importing.dicom_scans import NotMoledError, scans_of
from tasks.importing.filing import NewScan, Place, file_scan, require_room, writing_to
from tasks.importing.pseudonyms import Pseudonyms, table_for
from tasks.importing.settings import ImportSettings
from tasks.protocols.loading import load_protocol

Studies = dict[Patient, list[list[Series]]]
"""Each patient's studies, the earliest first."""


def _study_key(study: Sequence[Series]) -> str:
    return digest(study[0].study)


class _Import:
    """The records of the cohort say which study and series each scan came from, so that a repeat changes nothing."""

    def __init__(self, cohort: OwnedFolder, settings: ImportSettings, say: Callable[[str], None]) -> None:
        self._cohort, self._settings, self._say = cohort, settings, say
        self._protocol = load_protocol(settings.protocol) if settings.protocol else None
        self._earlier = {name: each.details for name, each in cohort.records.items() if "study" in each.details}
        listing = cohort.root.files(lambda folder: folder.startswith("sub-"))
        self._folders = {tuple(path.split("/")[:2]) for path in listing if path.startswith("sub-")}
        self.counts = Counter[str]()

    def subjects(self, patients: Sequence[Patient]) -> list[str]:
        if self._settings.subject:
            return [self._settings.subject]
        pseudonyms = Pseudonyms(table := table_for(self._cohort.root, self._settings.pseudonyms))
        pseudonyms.require_known(each["subject"] for each in self._earlier.values() if each["pseudonymous"])
        taken = {folder[0].removeprefix("sub-") for folder in self._folders}
        subjects = [pseudonyms.subject(patient, taken) for patient in patients]
        if not self._settings.dry_run:
            pseudonyms.save()
            self._say(f"Only {table} says who is who. Keep it, and keep it private.")
        return subjects

    def exams(self, subject: str, studies: Sequence[Sequence[Series]]) -> list[Exam]:
        """A named subject with one study has no sessions. Under a pseudonym, a later study can always follow."""
        if self._settings.session:
            return [Exam(subject, self._settings.session)]
        known = {each["study"]: each["session"] for each in self._earlier.values() if each["subject"] == subject}
        taken = {folder[-1] for folder in self._folders if folder[0] == f"sub-{subject}"}
        if self._settings.subject and len(studies) == 1 and not any(name.startswith("ses-") for name in taken):
            return [Exam(subject)]
        free = (str(number) for number in itertools.count(1) if f"ses-{number}" not in taken)
        return [Exam(subject, known[key] if (key := _study_key(each)) in known else next(free)) for each in studies]

    def add_study(self, exam: Exam, study: Sequence[Series]) -> None:
        self._say(exam.name)
        verdicts, open_choices = judge_study(study, _names(self._settings))
        phases = {verdict.phase.key: verdict.series for verdict in verdicts if verdict.role and verdict.phase}
        for verdict in verdicts:
            if magnitude := phases.get(verdict.series.key):
                outcome = f"the phase of series {magnitude.number}"
            elif verdict.role is None:
                outcome = f"passed over: {verdict.why}"
                if verdict.series.truncated:  # What is left of it may not show what it was.
                    outcome, self.counts["failed"] = "FAILED: a file of it is truncated", self.counts["failed"] + 1
            else:
                outcome = self._add(exam, verdict, [each for each in verdicts if each.role == verdict.role])
            self._say(f"  {verdict.series.name}: {outcome}")
        for choice in open_choices:
            self.fail(f"  FAILED: {choice}")

    def fail(self, line: str) -> None:
        self.counts["failed"] += 1
        self._say(line)

    def _add(self, exam: Exam, verdict: Verdict, alike: Sequence[Verdict]) -> str:
        source = {"subject": exam.subject, "session": exam.session, "series": verdict.series.key}
        mine = [name for name, details in self._earlier.items() if source.items() <= details.items()]
        taken_for = f"{verdict.role} ({verdict.why})"
        try:
            if self._is_in_place(verdict, mine):
                self.counts["already there"] += 1
                return f"{taken_for}, already imported"
            scans = scans_of(verdict, self._protocol)
            places = self._places(exam, scans, mine, sum(each.is_certain or each is verdict for each in alike) > 1)
            for place in places:
                require_room(self._cohort.root, place, self._settings.overwrite or place.record_name in mine)
            details = source | {"study": digest(verdict.series.study), "pseudonymous": not self._settings.subject}
            for place, scan in zip(places, scans, strict=True):
                self._earlier[place.record_name] = details | self._state(verdict)
                if not self._settings.dry_run:
                    file_scan(self._cohort, place, scan, True, self._earlier[place.record_name])
        except InputError as error:
            if isinstance(error, NotMoledError) and not verdict.is_certain:
                return "passed over: echo-planar, and no MOLED scan"
            self.counts["failed"] += 1
            return f"FAILED as the {verdict.role} scan: {reason(error)}"
        self.counts["to import" if self._settings.dry_run else "imported"] += 1
        names = ", ".join(f"{place.name}_{place.suffix}" for place in places)
        return " ".join([f"{taken_for}, {scans[0].summary}, as {names}.", *scans[0].notes])

    def _state(self, verdict: Verdict) -> dict[str, object]:
        protocol = self._protocol.name if self._protocol and verdict.role == "MOLED" else ""
        return {"role": verdict.role, "images": len(verdict.series.frames), "protocol": protocol}

    def _is_in_place(self, verdict: Verdict, records: Sequence[str]) -> bool:
        """Say whether a series needs no work. One whose files are gone, or that has grown, is imported again."""
        if self._settings.overwrite or not records:
            return False
        verdict.series.require_whole()
        now = self._state(verdict)
        for name in records:
            before = self._earlier[name]
            if before["role"] != now["role"] or (
                before["protocol"] and now["protocol"] not in ("", before["protocol"])
            ):
                raise InputError(f"it was imported as {before['role']} {before['protocol']} before; give --overwrite")
        return all(
            self._earlier[name]["images"] >= now["images"]
            and now["protocol"] in ("", self._earlier[name]["protocol"])
            and all((self._cohort.root / path).exists() for path in self._cohort.records[name].paths)
            for name in records
        )

    def _places(self, exam: Exam, scans: Sequence[NewScan], mine: Sequence[str], several: bool) -> list[Place]:
        """Give each scan the place that it had before, or else the first run that no other series has."""
        places: list[Place] = []
        for scan in scans:
            runs = [Place(exam, scan.entities, scan.suffix, run) for run in (None, *range(1, 1000))]
            own = [place for place in runs if place.record_name in mine and place not in places]
            if self._settings.run:
                own = [runs[self._settings.run + sum(place.suffix == scan.suffix for place in places)]]
            elif several or sum(each.suffix == scan.suffix for each in scans) > 1:
                own += [place for place in runs[1:] if place.record_name not in self._earlier and place not in places]
            places.append((own or runs)[0])
        return places


def _names(settings: ImportSettings) -> dict[Role, list[str]]:
    return {"T1w": settings.t1w, "T2w": settings.t2w, "fast": settings.fast, "MOLED": settings.moled}


def _studies(all_series: Sequence[Series], settings: ImportSettings) -> Studies:
    """Group the series, and refuse flags that do not fit them."""
    grouped: dict[tuple[Patient, str], list[Series]] = defaultdict(list)
    for series in all_series:
        grouped[series.patient, series.study].append(series)
    studies: Studies = defaultdict(list)
    for (patient, _), study in grouped.items():
        studies[patient].append(sorted(study, key=lambda series: series.number))
    if settings.subject and len(studies) > 1:
        raise InputError(f"the folder holds {len(studies)} patients; leave out --subject, and each gets a pseudonym")
    if settings.session and any(len(own) > 1 for own in studies.values()):
        raise InputError("a patient has several studies in the folder; leave out --session, and they are numbered")
    for role, names in _names(settings).items():
        for name in names:
            if not any(is_named(series, name) for series in all_series):
                raise InputError(f"--{role.lower()}: no series has the number or the description {name!r}")
    return studies


def import_dicom(source: Location, cohort: Location, settings: ImportSettings, say: Callable[[str], None]) -> int:
    """Add the scans of a DICOM folder to a cohort, and say what each series was taken for.

    Return the exit code: 0 if nothing failed, 1 if some series did, and 2 if nothing could be imported.
    """
    if cohort.resolved().holds(source.resolved()) and not (cohort / "sourcedata").resolved().holds(source.resolved()):
        raise InputError("the DICOM files name their patients, so the cohort must be another folder than theirs")
    cohort.require_writable()
    folder = read_folder(source)
    others = ", ".join(f"{count} {kind}" for kind, count in sorted(folder.other_files.items()))
    if not folder.series:
        raise InputError(f"the folder holds no readable MR image in DICOM format ({others or 'its files are damaged'})")
    studies = _studies(folder.series, settings)
    with nullcontext(OwnedFolder(cohort)) if settings.dry_run else writing_to(cohort) as owned:
        job = _Import(owned, settings, say)
        for subject, own in zip(job.subjects(list(studies)), studies.values(), strict=True):
            for exam, study in zip(job.exams(subject, own), own, strict=True):
                job.add_study(exam, study)
    for name in folder.unreadable:
        job.fail(f"FAILED: the file {name} is truncated or cannot be read, so its series is unknown")
    if others:
        say(f"Files passed over: {others}")
    say("Series: " + (", ".join(f"{count} {what}" for what, count in sorted(job.counts.items())) or "none of any use"))
    return 2 if not job.counts.keys() - {"failed"} else int("failed" in job.counts)
