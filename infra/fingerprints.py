"""Fingerprints: short digests by which a scan is known again, whatever its name, compression or date."""

import gzip
import hashlib
import io
import zlib
from typing import TYPE_CHECKING

from infra.storage import Location
from infra.streams import read_blocks

if TYPE_CHECKING:
    import numpy as np

MAX_BYTES = 2**32
"""No image within the reader's limits is larger, so the fingerprint of a file reads no further."""
_BLOCK = 2**22


def content_fingerprint(content: bytes) -> str:
    """Return the digest of exactly these bytes."""
    return hashlib.sha256(content).hexdigest()[:32]


def file_fingerprint(location: Location) -> str:
    """Return the digest of what a file holds once it is decompressed."""
    if location.name.endswith((".mrd", ".h5")):  # Raw k-space runs to gigabytes.
        digest = hashlib.sha256()
        for block in read_blocks(location):
            digest.update(block)
        return digest.hexdigest()[:32]
    content = location.read()
    if not content.startswith(b"\x1f\x8b"):
        return content_fingerprint(content)
    digest, stream = hashlib.sha256(), gzip.GzipFile(fileobj=io.BytesIO(content))
    try:
        while stream.tell() < MAX_BYTES and (block := stream.read(_BLOCK)):
            digest.update(block)
    except (EOFError, OSError, zlib.error):  # The image reader names the damage.
        return content_fingerprint(content)
    return digest.hexdigest()[:32]


def voxel_fingerprint(voxels: "np.ndarray") -> str:
    """Return a digest of an image's values that ignores their order, and so also its header and storage order."""
    bits = voxels[voxels != 0].astype("float32").view("uint32").astype("uint64")
    bits *= 0x9E3779B97F4A7C15
    bits ^= bits >> 29
    bits *= 0xBF58476D1CE4E5B9
    return f"{int(bits.sum()):016x}"
