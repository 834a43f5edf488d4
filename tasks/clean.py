"""Clearing work data that no completion record refers to."""

from infra.errors import InputError
from infra.records import read_records
from infra.storage import Location


def unused(work: Location) -> dict[str, int]:
    """Sizes by path: stores that a crash or a newer result left behind, and unfinished trainings."""
    if not (records := read_records(work / "records")) and not (work / "training").files():
        raise InputError(f"{work} is not a work area")
    used = {path for name, record in records.items() if name.startswith("preprocess-") for path in record.paths}
    sizes: dict[str, int] = {}
    for path, identity in work.files(lambda folder: folder.startswith(("preprocess", "training"))).items():
        folder = "/".join(path.split("/")[:2])
        if path.startswith(("preprocess/", "training/")) and folder not in used:
            sizes[folder] = sizes.get(folder, 0) + int(identity.partition("-")[0] or 0)
    return sizes
