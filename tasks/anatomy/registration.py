"""Rigid registration of a head to a fast scan.

Mattes mutual information finds the head from afar, and `models.preprocessing.alignment` places it precisely.
Fixed seeds and one thread make the result repeatable.
"""

from functools import cached_property

import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from models.preprocessing.alignment import COARSE, CORTEX_MM, FINE, Alignment, MovingImage, Scale, refine
from tasks.anatomy.grids import binned, moved
from tasks.cohort.volumes import Volume, foreground

SEARCH_MM = 5
"""The voxel size at which mutual information is taken."""
SEARCH_SAMPLES = 4000
SHADING_MM = 25
"""The standard deviation of the local mean that both images are divided by for the search."""
SURE_AGREEMENT = 0.6
"""No wrong position agrees this well, so the search may end."""


def _to_itk(volume: Volume) -> sitk.Image:
    """Return a volume as an ITK image whose world is our RAS, so that one geometry serves both."""
    image = sitk.GetImageFromArray(volume.voxels)
    image.SetSpacing(volume.spacing[::-1].tolist())  # ITK counts axes from the last.
    image.SetDirection((volume.affine[:3, :3] / volume.spacing)[:, ::-1].ravel().tolist())
    image.SetOrigin(volume.affine[:3, 3].tolist())
    return image


def _for_search(volume: Volume) -> Volume:
    """Return a small image without shading, and without the bright fat that would take most of a histogram's bins."""
    small = binned(volume, SEARCH_MM)
    head = foreground(small.voxels)
    total, share = (
        ndimage.gaussian_filter(each.astype(np.float32), SHADING_MM / small.spacing, mode="constant")
        for each in (small.voxels * head, head)
    )
    level = np.median(small.voxels[head])
    flat = small.voxels * (share + 0.01) / (total + 0.01 * level)
    return small.with_voxels(np.minimum(flat, np.percentile(flat[head], 98)).astype(np.float32))


def _centre(volume: Volume) -> np.ndarray:
    return np.asarray(apply_affine(volume.affine, np.argwhere(foreground(volume.voxels)).mean(axis=0)))


def _search(moving: Volume, fixed: Volume, centre: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Return the motion at the peak of mutual information that lies uphill from a shift by `offset`."""
    transform = sitk.Euler3DTransform(centre.tolist(), 0, 0, 0, offset.tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfThreads(1)
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsMattesMutualInformation(24)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(1, SEARCH_SAMPLES / moving.voxels.size), seed=1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(4.0, 0.2, 80, 0.6, gradientMagnitudeTolerance=1e-9)
    method.SetOptimizerScales([CORTEX_MM**2] * 3 + [1.0] * 3)
    method.SetInitialTransform(transform, inPlace=True)
    try:
        method.Execute(_to_itk(moving), _to_itk(fixed))  # ITK's transform starts from its first image.
    except RuntimeError:  # The images do not overlap from this start.
        return np.asarray(from_matvec(np.eye(3), offset))
    return np.asarray(from_matvec(np.reshape(transform.GetMatrix(), (3, 3)), transform.TransformPoint((0.0, 0.0, 0.0))))


class Registration:
    """The registration of one image to a scan that is indexed [slice, readout, phase] and holds `lines` lines.

    The moving image must be free of shading. `mask`, on its grid, is the region that has to line up.
    """

    def __init__(self, moving: Volume, mask: np.ndarray, fixed: Volume, lines: int) -> None:
        self.moving = MovingImage.of(moving.voxels, mask, moving.affine)
        self.fixed, self.lines = fixed, lines
        self.small_moving, self.small_fixed = _for_search(moving), _for_search(fixed)

    def _searched(self, flip: np.ndarray, from_centres: bool) -> np.ndarray:
        """Search from the files' own positions, or from where the heads' centres coincide."""
        moving = moved(self.small_moving, flip)
        offset = _centre(self.small_fixed) - _centre(moving) if from_centres else np.zeros(3)
        return _search(moving, self.small_fixed, self.moving.points.mean(axis=0), offset) @ flip

    def _refined(self, start: np.ndarray, scale: Scale) -> Alignment:
        return refine(self.moving, self.fixed.voxels, self.fixed.affine, self.lines, start, scale)

    @cached_property
    def _rough(self) -> Alignment:
        """Try both searches and the files' own positions, until one of them is surely right."""
        best = Alignment(np.eye(4), -1.0)
        for from_centres in (False, True, None):
            start = np.eye(4) if from_centres is None else self._searched(np.eye(4), from_centres)
            best = max(best, self._refined(start, COARSE), key=lambda each: each.agreement)
            if best.agreement > SURE_AGREEMENT:
                break
        return best

    def align(self) -> Alignment:
        """Return the best rigid motion."""
        return self._refined(self._rough.to_fixed, FINE)

    def mirror_advantage(self) -> float:
        """Return how much better the images agree once the moving one has its left and right exchanged."""
        flip = np.eye(4)
        flip[0] = -1, 0, 0, 2 * self.moving.points[:, 0].mean()
        return self._refined(self._searched(flip, from_centres=True), COARSE).agreement - self._rough.agreement

    def distance_moved(self, alignment: Alignment) -> float:
        """Return the mean distance in millimetres that the mask travels."""
        points = self.moving.points
        return float(np.linalg.norm(apply_affine(alignment.to_fixed, points) - points, axis=1).mean())
