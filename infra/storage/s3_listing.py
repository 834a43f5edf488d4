"""Listing a folder of a bucket. boto3 does it, since obstore gives up a whole listing for one key with '//' in it."""

from collections.abc import Collection, Iterator
from functools import cache, partial
from typing import Any

from infra.storage.location import FolderFilter
from infra.storage.s3_bucket import OUTAGE_SECONDS, Bucket, patiently


def _pages(bucket: Bucket, **query: str) -> Iterator[dict[str, Any]]:
    while True:
        yield (page := patiently(partial(bucket.client().list_objects_v2, Bucket=bucket.name, **query), OUTAGE_SECONDS))
        if not page["IsTruncated"]:
            return
        query["ContinuationToken"] = page["NextContinuationToken"]


def _common_beginnings(wanted: Collection[str], unwanted: Collection[str]) -> set[str]:
    """Return the shortest prefixes that cover the wanted folders and no others. Each name ends in a slash.

    One listing of 'su' reaches all of `sub-*` and none of `sourcedata`, where a listing for each subject would be slow.
    """
    taken = {name[:length] for name in unwanted for length in range(len(name))}
    return {next(name[:n] for n in range(len(name) + 1) if name[:n] not in taken) for name in wanted}


def list_objects(bucket: Bucket, folder: str, enter: FolderFilter) -> dict[str, dict[str, Any]]:
    """Return boto3's description of each object by its path in `folder`. Unwanted top-level folders cost no request."""

    @cache
    def is_wanted(path: str) -> bool:
        return not path or (is_wanted(path.rpartition("/")[0]) and enter(path))

    root = f"{folder}/" if folder else ""
    pages = list(_pages(bucket, Prefix=root, Delimiter="/"))
    names = {each["Prefix"].removeprefix(root) for page in pages for each in page.get("CommonPrefixes", ())}
    wanted = {name for name in names if is_wanted(name[:-1])}
    for beginning in sorted(_common_beginnings(wanted, names - wanted)):
        pages += _pages(bucket, Prefix=root + beginning)
    found = {each["Key"].removeprefix(root): each for page in pages for each in page.get("Contents", ())}
    # A key that ends in a slash is a folder, as consoles make them.
    return {path: each for path, each in found.items() if path[-1:] not in "/" and is_wanted(path.rpartition("/")[0])}
