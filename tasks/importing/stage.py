"""One exported file into a cohort. A format is a reader in a file of its own, and a line in `READERS`."""

from collections.abc import Callable

from infra.errors import InputError
from infra.storage import Location
from tasks.cohort.scans import Exam
from tasks.importing.charles import read_charles
from tasks.importing.filing import NewScan, Place, file_scan, require_room, writing_to
from tasks.importing.kspace import import_kspace
from tasks.importing.matlab import read_matlab
from tasks.importing.moled import moled_reader
from tasks.importing.settings import ImportSettings


def _read_raw(source: Location, settings: ImportSettings) -> NewScan:
    """With a protocol it is a MOLED scan that a Pulseq file acquired, and otherwise a Cartesian T2w."""
    if not settings.protocol:
        return import_kspace(source, settings)
    from tasks.importing.pulseq_raw import import_pulseq_raw  # Importing pypulseq takes about a second.

    return import_pulseq_raw(source, settings)


READERS: dict[str, Callable[[Location, ImportSettings], NewScan]] = {
    ".charles": moled_reader(read_charles),
    ".mat": moled_reader(read_matlab),
    ".h5": _read_raw,
    ".mrd": _read_raw,
    ".cfl": import_kspace,
}
"""The reader of each kind of file, by its extension in lower case."""


def import_scan(source: Location, cohort: Location, settings: ImportSettings) -> list[str]:
    """Add the scan in `source` to a cohort, and return what the user should know."""
    if (reader := READERS.get("." + source.name.rpartition(".")[2].lower())) is None:
        raise InputError(
            f"{source}: a folder of DICOM files can be imported, or a file that ends in {', '.join(READERS)}; "
            "NIfTI goes into a cohort as it is"
        )
    if not settings.subject:
        raise InputError(f"{source}: give --subject, the label that this scan gets in the cohort")
    scan = reader(source, settings)
    place = Place(Exam(settings.subject, settings.session or ""), scan.entities, scan.suffix, settings.run)
    require_room(cohort, place, settings.overwrite)
    if settings.dry_run:
        return [f"Would write {scan.summary} to {cohort / place.folder}/{place.pattern}", *scan.notes]
    with writing_to(cohort) as owned:
        file_scan(owned, place, scan, settings.overwrite)
    return [f"Wrote {scan.summary} to {cohort / place.folder}/{place.pattern}", *scan.notes]
