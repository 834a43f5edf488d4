"""Rigid alignment to a scan that is blurred along one axis, by predicting that scan.

Comparing intensities directly is biased: where the blur mixes fluid with tissue, a T1w matches better a little off
its true place. So the moving image passes through a model of the scan,

    scan = shading x lines(slices(contrast(moving))),

in which `contrast` is a free piecewise-linear function, `slices` averages over each slice, and `lines` keeps the
measured band. Gauss-Newton steps fit the motion and the contrast together. Only fine detail is compared, and places
that the model does not explain, such as lesions, count less.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from models.compiled import compiled
from models.fields import along_axes
from models.preprocessing.affines import from_parts, transformed, voxel_sizes
from models.preprocessing.resample import linear_resample

KNOTS = 10
"""The contrast function has this many knots within the mask, and as many outside, where bone is dark in both scans."""
SHADING_MM = 20
"""The standard deviation of the window in which the scan's brightness is fitted."""
MISFIT_MM = 4
"""The standard deviation of the window in which the model's misfit lowers the weights."""
CORTEX_MM = 60
"""A rotation of one radian moves the cortex by about this distance."""
MIN_POINTS = 500
MOST_STEPS = 10


@dataclass(frozen=True)
class Scale:
    """The level of detail of one round of steps. All values are in millimetres."""

    block: float
    """The scan is averaged over blocks of this size across slices and along the readout."""
    sample: float
    """The moving image is sampled at this distance along phase encoding."""
    detail: float
    """What a Gaussian with this standard deviation leaves of a slice is not compared."""
    tolerance: float
    """The round ends with a step that moves the cortex less than this."""


COARSE, FINE = Scale(3.5, 2.0, 5.0, 0.15), Scale(1.8, 1.0, 2.0, 0.03)


@dataclass(frozen=True)
class Alignment:
    to_fixed: np.ndarray
    """The 4x4 matrix from world points of the moving image to those of the fixed one."""
    agreement: float
    """The share of the variance of the fixed image's detail that the model explains."""


def _gaussian(size: int, width: float) -> np.ndarray:
    """Return the matrix that takes local means along an axis, with a standard deviation of `width` samples."""
    weights = np.exp(-0.5 * ((np.arange(size)[:, None] - np.arange(size)) / width) ** 2)
    weights[weights < 1e-5] = 0  # Denormal numbers are slow.
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _band_matrix(size: int, lines: int, new_size: int) -> np.ndarray:
    """Return the (size, new_size) matrix that keeps the central lines, and samples the same field of view anew."""
    frequencies = np.arange(-((lines - 1) // 2), (lines - 1) // 2 + 1)
    old, new = (np.exp(2j * np.pi * np.outer(np.arange(n) / n, frequencies)) for n in (size, new_size))
    return ((old.conj() @ new.T).real / size).astype(np.float32)


@compiled(fastmath=True)
def _knot_sums(levels: np.ndarray, inside: np.ndarray, across: int, along: int) -> np.ndarray:
    """Return the image of each knot's hat function, summed over blocks. `levels` is in units of knots."""
    depth, height, width = levels.shape
    sums = np.zeros((depth // across, height // along, 2 * KNOTS, width), np.float32)
    for z, x in np.ndindex(depth, height):
        line = sums[z // across, x // along]
        for y in range(width):
            knot, within = int(levels[z, x, y]), inside[z, x, y]
            above = levels[z, x, y] - np.float32(knot)
            line[knot, y] += within * (1 - above)
            line[knot + 1, y] += within * above
            line[KNOTS + knot, y] += (1 - within) * (1 - above)
            line[KNOTS + knot + 1, y] += (1 - within) * above
    return sums


@compiled(fastmath=True)
def _in_contrast(levels: np.ndarray, inside: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Return the sharp image that the values of the contrast function at its knots predict."""
    result = np.empty(levels.shape, np.float32)
    for at in np.ndindex(levels.shape):
        knot = int(levels[at])
        above = levels[at] - np.float32(knot)
        within = contrast[knot] * (1 - above) + contrast[knot + 1] * above
        outside = contrast[KNOTS + knot] * (1 - above) + contrast[KNOTS + knot + 1] * above
        result[at] = outside + inside[at] * (within - outside)
    return result


def _least_squares(columns: np.ndarray, target: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Solve for the coefficients of the rows of `columns`. One that the data do not decide stays near zero."""
    normal = ((columns * weights) @ columns.T).astype(float)
    normal += np.diag(1e-4 * normal.diagonal() + 1e-7 * normal.diagonal().mean() + 1e-30)
    return np.linalg.solve(normal, columns @ (target * weights))


@dataclass(frozen=True)
class _Blocks:
    """The part of the fixed scan that is compared, and the finer grid on which it is predicted."""

    voxels: np.ndarray
    affine: np.ndarray
    samples: tuple[int, int]
    """The number of points of the finer grid in a block, across slices and along the readout."""
    fine_affine: np.ndarray
    band: np.ndarray
    """The matrix from a line of the finer grid to a line of blocks."""

    @classmethod
    def around(cls, points: np.ndarray, fixed: np.ndarray, affine: np.ndarray, lines: int, scale: Scale) -> Self | None:
        """Return the blocks of whole lines that hold these world points, or None if the scan misses them."""
        spacing, size = voxel_sizes(affine).round(4), fixed.shape[2]  # A header's last bit must decide no tie below.
        indices, margin = transformed(np.linalg.inv(affine), points)[:, :2], 6 / spacing[:2]
        start = np.maximum(0, indices.min(axis=0) - margin).astype(int)
        stop = np.minimum(fixed.shape[:2], indices.max(axis=0) + margin + 1).astype(int)
        block = np.clip(np.round(scale.block / spacing[:2]), 1, fixed.shape[:2]).astype(int)
        depth, height = (stop - start) // block
        if min(depth, height - 4) < 1:
            return None
        samples = np.maximum(1, np.round(block * spacing[:2] / (1.4 * scale.sample))).astype(int)
        fine_size = min(size, round(size * spacing[2] / scale.sample))
        lines = min(lines, max(9, fine_size // 2))
        kept = fixed[start[0] :, start[1] :][: depth * block[0], : height * block[1]]
        means = kept.reshape(depth, block[0], height, block[1], size).mean(axis=(1, 3))

        def grid(steps: np.ndarray, count: int) -> np.ndarray:
            return affine @ from_parts(np.diag([*steps, size / count]), [*(start - 0.5 + steps / 2), 0])

        count = lines * 3 // 2
        return cls(
            means @ _band_matrix(size, lines, count),
            grid(block, count),
            (int(samples[0]), int(samples[1])),
            grid(block / samples, fine_size),
            _band_matrix(fine_size, lines, count) / np.float32(samples.prod()),
        )

    def smoothed(self, values: np.ndarray, millimetres: float) -> np.ndarray:
        sides = zip(self.voxels.shape, voxel_sizes(self.affine), strict=True)
        return along_axes(values, [_gaussian(size, millimetres / step) for size, step in sides])

    def detail(self, values: np.ndarray, millimetres: float) -> np.ndarray:
        """Return slices of blocks, with any leading axes, less their local mean."""
        _, height, width = self.voxels.shape
        _, along_readout, along_phase = millimetres / voxel_sizes(self.affine)
        return np.asarray(values - _gaussian(height, along_readout) @ (values @ _gaussian(width, along_phase).T))

    def sample(self, voxels: np.ndarray, affine: np.ndarray) -> np.ndarray:
        """Return a volume on the finer grid, with one more point on both sides of the slices for derivatives."""
        depth, height, _ = self.voxels.shape
        shape = depth * self.samples[0] + 2, height * self.samples[1], len(self.band)
        to_source = np.linalg.solve(affine, self.fine_affine @ from_parts(np.eye(3), (-1, 0, 0)))
        return linear_resample(voxels, to_source, shape, extend=True)

    def knot_images(self, levels: np.ndarray, inside: np.ndarray) -> np.ndarray:
        """Return what the scan would show if the contrast were one at a single knot, for each knot."""
        sums = _knot_sums(levels[1:-1], inside[1:-1], *self.samples)
        images = (sums.reshape(-1, len(self.band)) @ self.band).reshape(*sums.shape[:3], -1)
        return np.ascontiguousarray(np.moveaxis(images, 2, 0))

    def slopes(self, sharp: np.ndarray) -> np.ndarray:
        """Return how the scan of a predicted image changes along each world axis, for each millimetre."""
        depth, height, _ = self.voxels.shape
        derivatives = (sharp[2:] - sharp[:-2]) / 2, *np.gradient(sharp[1:-1], axis=(1, 2))
        shape = depth, self.samples[0], height, self.samples[1], -1
        scanned = np.array([each.reshape(shape).sum(axis=(1, 3)) @ self.band for each in derivatives])
        return np.tensordot(np.linalg.inv(self.fine_affine[:3, :3]).T.astype(np.float32), scanned, 1)


class _Fit:
    """The model of the scan within a region of blocks: its contrast, its shading and the weight of each block."""

    def __init__(self, blocks: _Blocks, region: np.ndarray, scale: Scale) -> None:
        self.blocks, self.region = blocks, region
        target = blocks.detail(blocks.voxels, scale.detail)[region]
        self.target = target / (target.std() or 1)
        self.shading, self.weights = np.ones_like(target), np.ones_like(target)
        self.residual = self.target

    def _local_mean(self, values: np.ndarray, millimetres: float) -> np.ndarray:
        placed = np.zeros(self.region.shape, np.float32)
        placed[self.region] = values
        return self.blocks.smoothed(placed, millimetres)[self.region]

    def update(self, knots: np.ndarray) -> np.ndarray:
        """Fit the model to the detail of the knots' images, and return the contrast at each knot."""
        contrast = _least_squares(knots * self.shading, self.target, self.weights).astype(np.float32)
        predicted = contrast @ knots
        power = self._local_mean(self.weights * predicted**2, SHADING_MM)
        match = self._local_mean(self.weights * predicted * self.target, SHADING_MM)
        prior = 0.02 * power.mean() + 1e-12
        self.shading = np.clip((match + prior) / (power + prior), 0.25, 4)
        self.residual = self.target - self.shading * predicted
        misfit = self._local_mean(self.residual**2, MISFIT_MM) / self._local_mean(np.ones_like(predicted), MISFIT_MM)
        self.weights = 1 / (0.3 + misfit / (misfit.mean() + 1e-12))
        return contrast

    @property
    def agreement(self) -> float:
        total = float(self.weights @ self.target**2)
        return 1 - float(self.weights @ self.residual**2) / total if total else 0.0


@dataclass(frozen=True)
class MovingImage:
    """An image that is free of shading, and the part of it that has to line up."""

    levels: np.ndarray
    """The intensities, in units of the contrast function's knots."""
    inside: np.ndarray
    affine: np.ndarray
    points: np.ndarray
    """Some thousands of world points that fill the mask."""

    @classmethod
    def of(cls, voxels: np.ndarray, mask: np.ndarray, affine: np.ndarray) -> Self:
        chosen = np.flatnonzero(mask)
        chosen = chosen[:: len(chosen) // 20_000 + 1]
        top = 1.1 * float(np.percentile(voxels.ravel()[chosen], 99.5)) or 1.0
        levels = np.minimum(voxels * np.float32((KNOTS - 1) / top), np.float32(KNOTS - 1.001))
        points = transformed(affine, np.transpose(np.unravel_index(chosen, mask.shape)))
        return cls(levels, mask.astype(np.float32), affine, points)


def refine(
    moving: MovingImage, fixed: np.ndarray, affine: np.ndarray, lines: int, start: np.ndarray, scale: Scale
) -> Alignment:
    """Improve a rigid motion that is right to about the scale's `detail`.

    `fixed` is indexed [slice, readout, phase] and holds `lines` central lines. `start` is as `Alignment.to_fixed`.
    """
    blocks = _Blocks.around(transformed(start, moving.points), fixed, affine, lines, scale)
    if blocks is None:
        return Alignment(start, 0.0)
    covered = linear_resample(moving.inside, np.linalg.solve(start @ moving.affine, blocks.affine), blocks.voxels.shape)
    # The rim is left out, since there the scans show fat and bone, which differ by more than a motion.
    region = (covered > 0.5) & (blocks.detail(covered, 2.5) < 0.12)
    if np.count_nonzero(region) < MIN_POINTS:
        return Alignment(start, 0.0)
    points = transformed(blocks.affine, np.argwhere(region))
    centre = points.mean(axis=0)
    levers = ((points - centre).T / CORTEX_MM).astype(np.float32)
    fit, to_fixed = _Fit(blocks, region, scale), start
    for number in range(MOST_STEPS):
        levels, inside = (blocks.sample(each, to_fixed @ moving.affine) for each in (moving.levels, moving.inside))
        knots = blocks.detail(blocks.knot_images(levels, inside), scale.detail)[:, region]
        if number == 0:
            fit.update(knots)  # The first fit only finds the shading and the weights.
        sharp = _in_contrast(levels, inside, fit.update(knots))
        slopes = blocks.detail(blocks.slopes(sharp), scale.detail)[:, region]
        columns = np.vstack([np.cross(slopes, levers, axis=0), -slopes, knots]) * fit.shading
        step = _least_squares(columns, fit.residual, fit.weights)[:6]
        step /= max(1, np.linalg.norm(step) / scale.detail)
        turn = Rotation.from_rotvec(step[:3] / CORTEX_MM).as_matrix()
        to_fixed = from_parts(turn, centre - turn @ centre + step[3:]) @ to_fixed
        if np.linalg.norm(step) < scale.tolerance:
            break
    return Alignment(to_fixed, fit.agreement)
