"""Files whose content lies elsewhere, as DataLad, git-annex and Git LFS leave them until they are fetched."""

import os

from infra.errors import InputError
from infra.storage import Location

_ANNEX = "a git-annex placeholder, whose content has not been fetched; run `datalad get` or `git annex get`"
_POINTERS = {
    b"annex/objects/": _ANNEX,
    b"version https://git-lfs": "a Git LFS pointer, whose content has not been fetched; run `git lfs pull`",
}


def read_fetched(location: Location, limit: int | None = None) -> bytes:
    """Read a file, or its first `limit` bytes. A placeholder is refused with the command that fetches it."""
    if os.path.islink(location.url) and not os.path.exists(location.url):
        broken = "a link to a file that is missing or out of reach; restore that file, or mount its disk"
        raise InputError(f"{location}: {_ANNEX if '/annex/objects/' in os.readlink(location.url) else broken}")
    content = location.read(limit)
    # Where links cannot be made, as on Windows, git stores a link's target as the file's content.
    start = content[:200].lstrip(b"./").removeprefix(b"git/")
    for marker, cause in _POINTERS.items():
        if start.startswith(marker):
            raise InputError(f"{location}: {cause}")
    return content
