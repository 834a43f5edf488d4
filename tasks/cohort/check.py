"""What each exam can be used for, judged from file names, headers and sidecars alone."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from infra.errors import InputError, StorageError, reason
from infra.nifti import Header, read_header
from infra.storage import DiskLocation, Location
from tasks.cohort import pairing
from tasks.cohort.scans import Cohort, Exam, Scan
from tasks.cohort.sidecars import require_t2_weighting, stated_sampling
from tasks.cohort.volumes import require_anatomy

HeaderReader = Callable[[Location], Header]


@dataclass
class Finding:
    """What one exam can be used for, and what stands in the way of other uses."""

    subject: str
    session: str
    uses: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """What is unusual, but does not keep the exam from being used."""

    @contextmanager
    def checking(self, *uses: str) -> Iterator[None]:
        """Record these uses if the block succeeds, and its error as a problem if it does not."""
        try:
            yield
            self.uses += [use for use in uses if use not in self.uses]
        except (InputError, StorageError) as error:
            if reason(error) not in self.problems:
                self.problems.append(reason(error))


def _check_anatomy(scans: Sequence[Scan | None], header_of: HeaderReader) -> None:
    for scan in filter(None, scans):
        holds_two_echoes = scan.suffix == "PDT2" and "echo" not in scan.entities
        require_anatomy(scan.location, header_of(scan.location), 2 if holds_two_echoes else None)


def _check_pair(pair: pairing.Pair, header_of: HeaderReader) -> None:
    _check_anatomy(pair.scans, header_of)
    stated_sampling(pair.t2)
    require_t2_weighting(pair.t2)


def _check_moled(files: list[Scan], header_of: HeaderReader) -> None:
    parts = list(pairing.moled_parts(files).values())
    if len({header_of(part.location).shape for part in parts}) > 1:
        raise InputError(f"{parts[0].location}: its parts differ in shape")
    if len(parts) == 1 and not header_of(parts[0].location).is_complex:
        raise InputError(f"{parts[0].location}: magnitude only; MOLED needs the phase too")
    if not any({"MOLEDProtocol", "MOLEDEchoTimes"} & part.metadata().keys() for part in parts):
        raise InputError(f"{parts[0].location}: its sidecar names no protocol, so infer will need --protocol")


def _check_raw(scan: Scan) -> None:
    """In a bucket, reading the header would take the whole file, so only its first bytes are looked at."""
    # Loading these takes longer than checking a small cohort without raw files.
    from infra.hdf5 import is_hdf5
    from infra.mrd import open_mrd
    from tasks.raw_scans.sorting import require_cartesian

    if isinstance(scan.location, DiskLocation) or not is_hdf5(scan.location):
        with open_mrd(scan.location) as measurement:
            require_cartesian(measurement)


def _is_only_a_template(exam: Exam) -> bool:
    """Say whether an exam without a T1w was evidently collected as a simulation template, which needs none."""
    if pairing.anatomy(exam, "T1w") or not pairing.anatomy(exam, "T2w") or exam.passed_over:
        return False
    try:
        return pairing.template_scans(exam).route != "t2w"
    except InputError:
        return False


def _check_exam(exam: Exam, prefer: Sequence[str]) -> Finding:
    if exam.problem:
        return Finding(exam.subject, exam.session, problems=[exam.problem])
    finding = Finding(exam.subject, exam.session, doubts=list(exam.doubts))
    header_of = cache(read_header)

    def each_scan(files: list[Scan]) -> list[list[Scan]]:
        return list(pairing.by_stem(pairing.preferred(files, prefer)).values())

    full_scans = [] if _is_only_a_template(exam) else pairing.anatomy(exam, "T2w")
    for uses, scans in ((("train", "retrospective"), full_scans), (("recon",), pairing.fast_scans(exam))):
        for files in each_scan(scans):
            with finding.checking(*uses):
                _check_pair(pairing.pair(exam, pairing.only(files), prefer), header_of)
    for files in each_scan(pairing.raw_scans(exam, fast=False) + pairing.raw_scans(exam, fast=True)):
        with finding.checking("raw"):
            _check_raw(pairing.only(files))
    for suffix in ("T2w", "T2starw"):
        for files in each_scan([scan for scan in pairing.moled_scans(exam) if scan.suffix == suffix]):
            with finding.checking("mapping"):
                _check_moled(files, header_of)
    if any(pairing.anatomy(exam, suffix) for suffix in ("T2w", "PDT2", "T2map")):
        with finding.checking("templates"):
            route, sources = pairing.template_scans(exam)
            _check_anatomy(sources, header_of)
            if route == "t2w" and sources[0]:
                require_t2_weighting(sources[0])
    if not finding.uses + finding.problems:
        finding.problems.append(reason(exam.missing("no T2w, fast, MOLED or template scan")))
    elif exam.passed_over and not any(exam.passed_over_note in problem for problem in finding.problems):
        finding.doubts.append(exam.passed_over_note)
    return finding


def check(cohort: Cohort, prefer: Sequence[str] = ()) -> list[Finding]:
    """Return a finding for each exam of the cohort, without reading any voxels."""
    # Threads hide a bucket's latency; on disk they would only contend for the interpreter.
    with ThreadPoolExecutor(1 if isinstance(cohort.root, DiskLocation) else 32) as pool:
        return list(pool.map(lambda exam: _check_exam(exam, prefer), cohort.exams))
