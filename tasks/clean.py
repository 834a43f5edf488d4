"""Clearing work data that nothing needs. Only what records list, or what only quickmri names so, is deleted."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from infra.errors import InputError
from infra.ownership import RECORDS, TEMPORARY, OwnedFolder
from infra.storage import Location, size_of
from tasks.format_1.folders import earlier_records
from tasks.runner.locks import LOCK, Locks
from tasks.runner.planning import completions
from tasks.scratch import TRAINING_SCRATCH

_FORMAT_1_STORE = re.compile(
    r"preprocess/[^/]+-[0-9a-f]{16}\.zarr/((t1|t2|fast|mask|gain)/(c/0/0/0|zarr\.json)|zarr\.json)"
    r"|records/preprocess-[0-9a-f]{8}/[^/]+\.json"
)


@dataclass
class _Unused:
    records: list[str] = field(default_factory=list)
    scratch: list[str] = field(default_factory=list)
    of_format_1: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    """The bytes of all of them, by their folder in the work area."""


def _unused(work: OwnedFolder) -> _Unused:
    """Find stores that a crash or a newer scan left behind, stores of format 1, and unfinished trainings."""
    files = work.root.files(lambda folder: folder.partition("/")[0] in ("preprocess", "training"))
    finished = {
        name: each for name, each in completions(work, "preprocess".__eq__).items() if not work.records[name].pending
    }
    by_age = sorted(finished, key=lambda name: finished[name].facts["time"])
    latest = set({finished[name].facts["source"]: name for name in by_age}.values())
    found = _Unused([name for name in work.records if name.startswith("preprocess/") and name not in latest])
    found.scratch = list(filter(TRAINING_SCRATCH.fullmatch, files))
    for path, record in earlier_records(work.root, lambda folder: folder.startswith("preprocess-")):
        found.of_format_1 += [
            *(each for each, identity in record["outputs"].items() if files.get(each) == identity),
            path,
        ]
    listed = (path for name in found.records for path in work.records[name].paths)
    for path in filter(files.get, (*listed, *found.scratch, *found.of_format_1)):
        folder = "/".join(path.split("/")[:2])
        found.sizes[folder] = found.sizes.get(folder, 0) + size_of(files[path])
    return found


def clean(out: Location, work: Location, dry_run: bool, say: Callable[[str], None]) -> dict[Location, int]:
    """Return the sizes of what was freed. It waits for every run that uses OUT or the work area."""
    has_run = (work / LOCK).exists() or (work / RECORDS).files() or any(earlier_records(work, bool))
    if not has_run and not any(
        map(TRAINING_SCRATCH.fullmatch, (f"training/{each}" for each in (work / "training").files()))
    ):
        raise InputError(f"{work} is not a work area: quickmri has kept nothing there")
    with Locks(say) as locks, ExitStack() as stack:
        if not dry_run:
            if (out / LOCK).exists() or (out / RECORDS).files():
                locks.keep(out)
            stack.enter_context(locks.without_users(work))
        area = OwnedFolder(work)
        unused = _unused(area)
        # A folder within OUT can be the OUT of another run, whose temporary files may be in use.
        files = out.files()
        others = tuple(
            path.removesuffix(LOCK) for path in files if path.endswith(f"/{LOCK}") and out / path != work / LOCK
        )
        temporary = [path for path in files if TEMPORARY.fullmatch(path) and not path.startswith(others)]
        if not dry_run:
            for name in unused.records:
                area.discard(name)
            area.delete_scratch(unused.scratch, TRAINING_SCRATCH)
            area.delete_scratch(unused.of_format_1, _FORMAT_1_STORE)
            OwnedFolder(out).delete_scratch(temporary, TEMPORARY)
    return {work / path: size for path, size in unused.sizes.items()} | {
        out / path: size_of(files[path]) for path in temporary
    }
