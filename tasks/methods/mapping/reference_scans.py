"""Which of an exam's scans a MOLED scan's maps can be compared with."""

from collections.abc import Sequence
from dataclasses import dataclass

from tasks.cohort import pairing
from tasks.cohort.scans import Exam, Scan
from tasks.methods.mapping.result import MoledScan
from tasks.runner.items import Item, Rejection

REFERENCE_SUFFIXES = {"t2": "MESE", "t2star": "MEGRE"}


@dataclass(frozen=True)
class ReferencedScan:
    name: str
    scan: MoledScan
    references: dict[str, tuple[Scan, ...]]
    """The magnitude files of one multi-echo scan, by the map that it gives."""
    labels: Scan | None
    """The user's own regions."""


def _one_series(scans: list[Scan], prefer: Sequence[str]) -> tuple[Scan, ...]:
    """Return the echoes of the preferred series. Among equals, such as runs, the first is taken."""
    scans = pairing.preferred(scans, prefer)
    return tuple(scan for scan in scans if scan.stem(("echo", "part")) == scans[0].stem(("echo", "part")))


def with_references(
    item: Item[MoledScan], exam: Exam, maps: Sequence[str], prefer: Sequence[str]
) -> Item[ReferencedScan] | Rejection:
    """Turn the item that maps a scan into one that scores it. Without a reference, the scan is skipped."""
    found = {name: _one_series(pairing.anatomy(exam, REFERENCE_SUFFIXES[name]), prefer) for name in maps}
    if not (references := {name: echoes for name, echoes in found.items() if echoes}):
        wanted = " or ".join(REFERENCE_SUFFIXES[name] for name in maps)
        return Rejection("evaluate", exam, item.name, f"it has no {wanted} scan to compare with", "skipped")
    labels = pairing.preferred(
        [scan for scan in pairing.anatomy(exam, "dseg") if "space" not in scan.entities], prefer
    )[:1]
    job = ReferencedScan(item.name, item.job, references, next(iter(labels), None))
    scans = [*item.scans, *(scan for echoes in references.values() for scan in echoes), *labels]
    return Item(
        item.name, job, scans, settings="references", subject=item.subject, session=item.session, doubts=item.doubts
    )
