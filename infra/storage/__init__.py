"""Files and folders on disk or S3, behind one interface."""

import os

from infra.storage.disk import DiskLocation
from infra.storage.location import Location, absolute, json_bytes, size_of

__all__ = ["DiskLocation", "Location", "absolute", "json_bytes", "locate", "size_of"]


def locate(place: str | os.PathLike[str]) -> Location:
    """Return the location that a path or an `s3://` URL names."""
    url = absolute(os.fspath(place))
    if url.startswith("s3://"):
        from infra.storage.s3 import S3Location  # Importing boto3 is slow, and most commands do without it.

        return S3Location(url)
    return DiskLocation(url)
