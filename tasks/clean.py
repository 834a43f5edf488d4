"""Clearing work data that no completion record refers to."""

from infra.errors import InputError
from infra.records import read_records
from infra.storage import Location, size_of
from tasks.runner import Run
from tasks.settings import RunOptions


def unused(work: Location) -> dict[str, int]:
    """Sizes by path: stores that a crash or a newer result left behind, and unfinished trainings."""
    if not (records := read_records(work / "records")) and not (work / "training").files():
        raise InputError(f"{work} is not a work area")
    used = {path for name, record in records.items() if name.startswith("preprocess-") for path in record.paths}
    sizes: dict[str, int] = {}
    for path, identity in work.files(lambda folder: folder.startswith(("preprocess", "training"))).items():
        folder = "/".join(path.split("/")[:2])
        if path.startswith(("preprocess/", "training/")) and folder not in used:
            sizes[folder] = sizes.get(folder, 0) + size_of(identity)
    return sizes


def clean(out: Location, work: Location, dry_run: bool) -> dict[Location, int]:
    """Also removes the temporary files of killed writers. It waits for a run in OUT, and returns the sizes."""
    unused(work)  # Refuses what is no work area, before a lock is written.
    with Run(out, RunOptions(work=work.url, dry_run=dry_run)) as run, run.alone_in(out), run.alone_in(work):
        found = {work / path: size for path, size in unused(work).items()}
        for path, identity in out.files().items():
            if path.endswith(".partial") and path.rpartition("/")[2].startswith("."):
                found[out / path] = size_of(identity)
        for location in () if dry_run else found:
            location.delete()
    return found
