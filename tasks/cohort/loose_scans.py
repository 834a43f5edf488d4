"""Scans that a Python caller hands over one by one, as paths or as nibabel images."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import nibabel as nib
import numpy as np
from nibabel.spatialimages import SpatialImage

from infra.errors import InputError
from infra.storage import Location, locate
from infra.storage.memory import MemoryFile
from tasks.cohort.bids import bids_exams
from tasks.cohort.scans import Scan

GivenImage: TypeAlias = str | os.PathLike[str] | SpatialImage
SUBJECT = "scan"
_IN_BIDS = re.compile(r"(.+)/sub-[^/]+/(ses-[^/]+/)?anat/[^/]+")


def _as_file(image: SpatialImage, argument: str) -> MemoryFile:
    """Store the voxels in the type that they have, since a header's own type would round them."""
    voxels = np.asanyarray(image.dataobj)
    voxels = voxels.astype({"bool": np.uint8, "float16": np.float32}.get(voxels.dtype.name, voxels.dtype), copy=False)
    kind = nib.Nifti2Image if isinstance(image.header, nib.Nifti2Header) else nib.Nifti1Image
    return MemoryFile(
        f"the image `{argument}`", kind(voxels, image.affine, image.header, dtype=voxels.dtype).to_bytes()
    )


def _sidecars(file: Location) -> dict[Location, str]:
    """Return a file's sidecars: those that BIDS lets it inherit, or else the one beside it."""
    if match := _IN_BIDS.fullmatch(file.url):
        for scan in (scan for exam in bids_exams(locate(match[1])) for scan in exam.scans if scan.location == file):
            return scan.sidecars
    beside = file.parent / f"{file.name.removesuffix('.gz').removesuffix('.nii')}.json"
    return {beside: identity} if (identity := beside.identity()) else {}


def loose_scan(
    image: GivenImage,
    argument: str,
    suffix: str,
    entities: Mapping[str, str] | None = None,
    implied: Mapping[str, Any] | None = None,
) -> Scan:
    """Return an image as a cohort would list it. `argument` is what messages call an image that has no file."""
    if not isinstance(image, str | os.PathLike | SpatialImage):
        raise InputError(f"`{argument}` must be a path or a nibabel image, and is of type {type(image).__name__}")
    path = image.get_filename() if isinstance(image, SpatialImage) else image
    try:
        file = None if path is None else locate(path)
    except ValueError as error:
        raise InputError(f"`{argument}`: {error}") from None
    location = file if file and not isinstance(image, SpatialImage) else _as_file(image, argument)
    named = {"sub": SUBJECT, **(entities or {})}
    return Scan(
        location, location.identity() or "", named, suffix, _sidecars(file) if file else {}, dict(implied or {})
    )
