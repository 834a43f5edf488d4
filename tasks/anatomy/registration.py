"""Rigid registration by Mattes mutual information. Fixed seeds and one thread make it repeatable."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine
from scipy import ndimage

from models.recon.sampling import low_pass
from tasks.anatomy.itk import binned, linear_resample, to_itk
from tasks.cohort.volumes import Volume, foreground

# Voxel size in millimetres, samples, and the optimiser's first and last step in millimetres.
LEVELS = ((6, 3000, 4.0, 0.2), (3, 10_000, 1.0, 0.05), (1, 40_000, 0.4, 0.02))


@dataclass(frozen=True)
class Alignment:
    t1_to_t2: np.ndarray
    """Takes world points of the T1w to those of the T2w."""
    moved_mm: float
    """Mean distance that the region travels."""
    agreement: float


def _points(region: Volume, most: int = 20_000) -> np.ndarray:
    indices = np.argwhere(region.voxels)
    return apply_affine(region.affine, indices[:: len(indices) // most + 1])


def _centre(volume: Volume) -> np.ndarray:
    return _points(volume.with_voxels(foreground(volume.voxels))).mean(0)


def _matrix(transform: sitk.Euler3DTransform) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3] = np.reshape(transform.GetMatrix(), (3, 3))
    matrix[:3, 3] = transform.TransformPoint((0.0, 0.0, 0.0))
    return matrix


def _clipped(volume: Volume) -> sitk.Image:
    """Bright fat and vessels would otherwise take most of the histogram's bins."""
    sample = volume.voxels.ravel()[::5]
    return to_itk(
        volume.with_voxels(np.minimum(volume.voxels / np.percentile(sample[sample > 0], 99), 1).astype(np.float32))
    )


def _refine(
    transform: sitk.Euler3DTransform, t1: Volume, t2: Volume, region: Volume | None, level: tuple[float, ...]
) -> float:
    """Improve the transform in place, and return the mutual information reached."""
    _, samples, first_step, last_step = level
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfThreads(1)
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetMetricSamplingStrategy(method.RANDOM)
    covered = region.voxels.sum() * region.voxel_litres / t1.voxel_litres if region else t1.voxels.size
    method.SetMetricSamplingPercentage(float(min(1, samples / covered)), seed=1)
    if region:
        method.SetMetricFixedMask(to_itk(region))
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(first_step, last_step, 80, 0.6, gradientMagnitudeTolerance=1e-9)
    method.SetOptimizerScales([60.0**2] * 3 + [1.0] * 3)  # A radian moves the cortex by about 60 mm.
    method.SetInitialTransform(transform, inPlace=True)
    try:
        method.Execute(_clipped(t1), _clipped(t2))
    except RuntimeError:  # The images do not overlap from this start.
        return 0.0
    return -float(method.GetMetricValue())


def _correlation_ratio(first: np.ndarray, second: np.ndarray) -> float:
    """The share of the second's variance that a function of the first explains."""
    if len(second) < 100 or not second.var():
        return 0.0
    return float(np.var([part.mean() for part in np.array_split(second[first.argsort()], 16)]) / second.var())


def agreement(t1: Volume, t2: Volume, region: Volume, lines: int) -> float:
    """How much better the fine structure of two aligned images matches than it does 5 mm along the readout.

    Two heads share their coarse structure wherever they overlap, but only one head has this peak. Both images
    are first cut to the fast scan's lines, so that they are equally blurred.
    """
    grid = binned(t2, 1.5)
    first, second = (
        ndimage.gaussian_filter(sharp := low_pass(voxels, lines), 1 / grid.spacing)
        - ndimage.gaussian_filter(sharp, 5 / grid.spacing)
        for voxels in (linear_resample(binned(t1, 1.5), grid), grid.voxels)
    )
    inside = linear_resample(region, grid) > 0.5
    step = max(1, round(5 / grid.spacing[1]))
    ratios = [_correlation_ratio(first[inside][::3], np.roll(second, n * step, 1)[inside][::3]) for n in (-1, 0, 1)]
    return ratios[1] - (ratios[0] + ratios[2]) / 2


def register(t1: Volume, t2: Volume, mask: np.ndarray, lines: int) -> Alignment:
    """`mask`, on the T1w's grid, is the region that has to line up in the end."""
    region = binned(t1.with_voxels(mask), 2)
    region = region.with_voxels(region.voxels > 0.5)
    coarse = binned(t1, LEVELS[0][0]), binned(t2, LEVELS[0][0])
    centre = _points(region).mean(0)
    # Start from where the headers put the images, and from the heads' centres made to coincide.
    offsets = np.zeros(3), _centre(coarse[1]) - _centre(coarse[0])
    starts = [sitk.Euler3DTransform(centre.tolist(), 0, 0, 0, offset.tolist()) for offset in offsets]
    transform = max(starts, key=lambda start: _refine(start, *coarse, None, LEVELS[0]))
    for level in LEVELS[1:]:
        _refine(transform, binned(t1, level[0]), binned(t2, level[0]), region, level)
    matrix, points = _matrix(transform), _points(region)
    moved = float(np.linalg.norm(apply_affine(matrix, points) - points, axis=1).mean())
    t1, region = (Volume(each.voxels, matrix @ each.affine) for each in (t1, region))
    return Alignment(matrix, moved, agreement(t1, t2, region, lines))
