"""Volumes as SimpleITK images. Its world is our RAS, so that one geometry serves both."""

import numpy as np
import SimpleITK as sitk

from tasks.cohort.volumes import Volume


def to_itk(volume: Volume) -> sitk.Image:
    image = sitk.GetImageFromArray(volume.voxels.astype(np.uint8) if volume.voxels.dtype == bool else volume.voxels)
    image.SetSpacing(volume.spacing[::-1].tolist())  # ITK counts axes from the last.
    image.SetDirection((volume.affine[:3, :3] / volume.spacing)[:, ::-1].ravel().tolist())
    image.SetOrigin(volume.affine[:3, 3].tolist())
    return image


def binned(volume: Volume, millimetres: float) -> Volume:
    """Averaged over blocks of about this size."""
    factors = np.clip(np.round(millimetres / volume.spacing), 1, np.maximum(1, np.array(volume.voxels.shape) // 8))
    voxels = volume.voxels.astype(np.float32, copy=False)
    for axis, factor in enumerate(factors.astype(int)):
        lines = np.moveaxis(voxels, axis, 0)
        whole = len(lines) // factor * factor
        voxels = (
            np.moveaxis(np.mean([lines[n:whole:factor] for n in range(factor)], 0), 0, axis) if factor > 1 else voxels
        )
    to_fine = np.diag([*factors, 1.0])
    to_fine[:3, 3] = (factors - 1) / 2
    return Volume(np.ascontiguousarray(voxels), volume.affine @ to_fine)


def linear_resample(volume: Volume, onto: Volume) -> np.ndarray:
    source = to_itk(volume.with_voxels(volume.voxels.astype(np.float32)))
    target = to_itk(onto.with_voxels(np.zeros(onto.voxels.shape, bool)))
    return np.asarray(sitk.GetArrayFromImage(sitk.Resample(source, target)))
