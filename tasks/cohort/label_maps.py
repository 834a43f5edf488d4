"""Whole-head label maps at 1 mm with FreeSurfer's numbers, from which training anatomy is painted."""

import numpy as np
from scipy import ndimage

from infra.errors import InputError
from infra.storage import Location
from tasks.cohort.volumes import read_map

LABEL_LIMIT = 1024
"""Labels from this number on are read as background."""
WHITE_MATTER_AND_CORTEX = (2, 3, 41, 42)


def list_label_maps(folder: Location) -> dict[Location, str]:
    """Return the label maps in a folder, sorted by name, with their identities."""
    maps = {
        folder / path: found for path, found in sorted(folder.files().items()) if path.endswith((".nii", ".nii.gz"))
    }
    if not maps:
        raise InputError(f"{folder} holds no label map (*.nii[.gz])")
    return maps


def read_labels(location: Location) -> np.ndarray:
    """Read a label map, cut to the head, with axes towards superior, right and anterior."""
    volume = read_map(location)[0].viewed_like(np.eye(4)[:, [2, 0, 1, 3]])
    if not np.allclose(volume.spacing, 1, atol=0.1):
        raise InputError(f"{location}: a label map needs voxels of 1 mm, not {volume.spacing.round(2)}; resample it")
    labels = np.where(volume.voxels < LABEL_LIMIT, volume.voxels, 0).astype(np.int16)
    if (volume.voxels % 1).any() or not np.isin(WHITE_MATTER_AND_CORTEX, labels[::2, ::2, ::2]).all():
        raise InputError(f"{location} is not a label map with FreeSurfer's numbers for white matter and cortex")
    return np.ascontiguousarray(labels[ndimage.find_objects((labels > 0).view(np.uint8))[0]])
