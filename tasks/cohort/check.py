"""What each exam can be used for, from file names, headers and sidecars alone."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache

from infra.errors import InputError, StorageError, reason
from infra.nifti import Header, read_header
from infra.storage import DiskLocation, Location
from tasks.cohort import pairing
from tasks.cohort.scans import Cohort, Exam, Scan
from tasks.cohort.volumes import require_anatomy, stated_sampling


@dataclass
class Finding:
    subject: str
    session: str
    uses: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def _check(exam: Exam, prefer: Sequence[str]) -> Finding:
    finding = Finding(exam.subject, exam.session)
    header: Callable[[Location], Header] = cache(read_header)

    def trying(uses: Sequence[str], examine: Callable[..., object], *arguments: object) -> None:
        try:
            examine(*arguments)
            finding.uses += [use for use in uses if use not in finding.uses]
        except (InputError, StorageError) as error:
            finding.problems += [] if reason(error) in finding.problems else [reason(error)]

    def volumes(*scans: Scan | None) -> None:
        for scan in filter(None, scans):
            two_echoes = scan.suffix == "PDT2" and "echo" not in scan.entities
            require_anatomy(scan.location, header(scan.location), 2 if two_echoes else None)

    def paired(files: list[Scan]) -> None:
        pair = pairing.pair(exam, pairing.only(files), prefer)
        volumes(*pair.scans)
        stated_sampling(pair.t2)

    def moled(files: list[Scan]) -> None:
        parts = list(pairing.moled_parts(files).values())
        if len({header(part.location).shape for part in parts}) > 1:
            raise InputError(f"{parts[0].location}: its parts differ in shape")
        if len(parts) == 1 and not header(parts[0].location).is_complex:
            raise InputError(f"{parts[0].location}: magnitude only; MOLED needs the phase too")
        if not any({"MOLEDProtocol", "MOLEDEchoTimes"} & part.metadata().keys() for part in parts):
            raise InputError(f"{parts[0].location}: its sidecar names no protocol, so infer will need --protocol")

    if exam.problem:
        return Finding(exam.subject, exam.session, problems=[exam.problem])
    groups = (
        (("train", "retrospective"), paired, pairing.anatomy(exam, "T2w")),
        (("recon",), paired, pairing.fast_scans(exam)),
        *((("mapping",), moled, [s for s in pairing.moled_scans(exam) if s.suffix == n]) for n in ("T2w", "T2starw")),
    )
    for uses, examine, scans in groups:
        for files in pairing.by_stem(pairing.preferred(scans, prefer)).values():
            trying(uses, examine, files)
    if any(pairing.anatomy(exam, suffix) for suffix in ("T2w", "PDT2", "T2map")):
        trying(("templates",), lambda: volumes(*pairing.template_scans(exam)[1]))
    if not finding.uses + finding.problems:
        finding.problems.append("no T2w, fast, MOLED or template scan")
    return finding


def check(cohort: Cohort, prefer: Sequence[str] = ()) -> list[Finding]:
    # Threads hide a bucket's latency; on disk they would only contend for the interpreter.
    with ThreadPoolExecutor(1 if isinstance(cohort.root, DiskLocation) else 32) as pool:
        return list(pool.map(lambda exam: _check(exam, prefer), cohort.exams))
