"""Reading what regions are drawn from: label images with their names, and the brains of T1w scans."""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from infra.errors import InputError
from infra.nifti import read_image
from infra.storage import Location
from infra.tables import read_text, split_rows
from models.preprocessing.bias import bias_field
from models.regions.images import Image
from tasks.anatomy.brain import brain_mask
from tasks.anatomy.grids import binned
from tasks.cohort.volumes import Volume, read_anatomy
from tasks.regions.jobs import LabelFiles
from tasks.synthesis.heads import icbm_template

MAX_LABEL = 2**24
"""The reader's 32-bit numbers hold every whole number up to this one."""
MAX_REGIONS = 5000


@dataclass(frozen=True)
class Labels:
    volume: Volume
    names: dict[int, str]


def _read_names(table: Location) -> dict[int, str]:
    try:
        heading, *rows = (row for row in split_rows(read_text(table), "\t") if any(row))
        index, name = map([cell.lower() for cell in heading].index, ("index", "name"))
        return {int(row[index]): row[name] for row in rows}
    except (ValueError, IndexError):
        raise InputError(
            f"{table}: needs the tab-separated columns index and name, with a whole number in each row"
        ) from None


def read_labels(files: LabelFiles) -> Labels:
    voxels, header = read_image(files.image)
    if voxels.ndim > 3 or header.is_complex or voxels.min() < 0 or not 0 < voxels.max() <= MAX_LABEL:
        raise InputError(f"{files.image}: regions must be one 3D image of labels from 1 up, with 0 for none")
    labels = voxels.round()
    # A file that stores its labels with a slope gives them back only nearly whole.
    if np.abs(labels - voxels).max() > 0.05 or len(np.unique(labels[::2, ::2, ::2])) > MAX_REGIONS:
        raise InputError(f"{files.image}: its values are no labels; was it interpolated, or is it a probability map?")
    return Labels(
        Volume(labels.astype(np.min_scalar_type(int(labels.max()))), header.affine),
        _read_names(files.table) if files.table else {},
    )


def _levelled(t1: Volume, mask: np.ndarray) -> Image:
    """Return the brain at about one in white matter, and its mask, on a grid that ends just outside the brain."""
    ends = [np.flatnonzero(mask.any(axis=others))[[0, -1]] for others in ((1, 2), (0, 2), (0, 1))]
    margins = np.ceil(20 / t1.spacing).astype(int)
    box = tuple(
        slice(max(0, low - margin), high + margin + 1) for (low, high), margin in zip(ends, margins, strict=True)
    )
    affine = t1.affine.copy()
    affine[:, 3] = t1.affine @ [*(each.start for each in box), 1]
    brain = t1.voxels[box] * mask[box]
    return Image.of(affine, brain / np.percentile(brain[mask[box]][::7], 90), mask[box])


def read_brain(location: Location) -> Image:
    """Read a T1w as two channels: its brain, free of shading, and the brain's mask."""
    t1 = binned(read_anatomy(location)[0], 0.9)
    mask = brain_mask(t1, location)[0]
    return _levelled(t1.with_voxels(t1.voxels / bias_field(t1.voxels, mask, t1.spacing)), mask)


@cache
def icbm_brain() -> Image:
    t1 = Volume(*icbm_template("t1"))
    return _levelled(t1, t1.voxels > 0.05)


@lru_cache(1)
def read_atlas(files: LabelFiles, template: Location | None, _identities: str) -> tuple[Labels, Image]:
    """Return an atlas and its template's brain. A worker keeps them for as long as the files' identities last."""
    return read_labels(files), read_brain(template) if template else icbm_brain()
