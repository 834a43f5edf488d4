"""An interpolated exam on the grid that its scan was acquired on. There a network is both quicker and more accurate."""

from typing import NamedTuple

import numpy as np
from scipy import signal

from models.preprocessing.band import interpolate_magnitude
from models.recon.sampling import Sampling
from tasks.anatomy.prepared import PreparedExam


class NetworkInputs(NamedTuple):
    t1: np.ndarray
    fast: np.ndarray
    brain: np.ndarray
    sampling: Sampling


def resized(voxels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the slices of a magnitude volume in another size, by their spectra. Voxel 0 stays in place."""
    for axis in (1, 2):
        if voxels.shape[axis] != shape[axis]:
            voxels = np.abs(np.array([signal.resample(plane, shape[axis], axis=axis - 1) for plane in voxels]))
    return voxels


def on_acquired_grid(exam: PreparedExam) -> NetworkInputs:
    """Return an exam's levelled images without the scanner's interpolation. `resized` takes a result back."""
    t1, fast, brain = exam.levelled("t1"), exam.levelled("fast"), exam.read("mask")
    lines, (depth, height, width) = exam.band[1], fast.shape
    # A magnitude image needs two voxels for each line.
    factor = min(exam.description.acquisition.interpolation, width / (2 * lines))
    if factor <= 1:
        return NetworkInputs(t1, fast, brain, exam.sampling)
    shape = depth, round(height / factor), round(width / factor)
    rows, columns = (np.arange(new) * old // new for new, old in zip(shape[1:], (height, width), strict=True))
    fast = resized(interpolate_magnitude(fast, 2, shape[2], lines), shape)
    return NetworkInputs(resized(t1, shape), fast, brain[:, rows][..., columns], Sampling.central(shape, lines))
