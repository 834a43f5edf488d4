"""From raw multi-coil EPI to one complex image. k-space has the shape (coils, readout, phase)."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from models.kspace import fit_matrix, to_image, to_kspace

KERNEL_SAMPLES = 5
REGULARISATION = 1e-4
SMOOTHING = 0.025
"""The coils' sensitivities are smoothed over this share of the field of view."""
MIN_CALIBRATION_LINES = 8
WEAKEST_MODE = 0.1
"""Regridding leaves out the patterns that a readout samples this much more weakly than the best one."""


def _regridding_matrix(k_read: np.ndarray, samples: int) -> np.ndarray:
    """Return the (samples, acquired) matrix that takes one readout to a Cartesian line.

    It fits a profile over the whole field of view that the readout samples, by least squares, and keeps its middle.
    """
    spacing = np.abs(np.gradient(k_read))
    width = max(samples, round(samples / spacing.max()))
    positions = (np.arange(width) - width // 2) / samples
    encoding = np.sqrt(spacing)[:, None] * np.exp(-2j * np.pi * np.outer(k_read, positions))
    profile = np.linalg.pinv(encoding, WEAKEST_MODE) * np.sqrt(spacing)
    return to_kspace(fit_matrix(profile, (samples, len(k_read))), (0,))


def regridded(readouts: np.ndarray, k_read: np.ndarray, samples: int) -> np.ndarray:
    """Put (coils, acquired, lines) on `samples` points of rising k. This undoes ramp sampling and oversampling.

    `k_read` has shape (lines, acquired), and holds each sample's distance in steps from the point `samples` // 2.
    """
    lines = np.zeros((len(readouts), samples, len(k_read)), complex)
    waiting = np.ones(len(k_read), bool)
    while waiting.any():  # The lines of one direction share their matrix.
        path = k_read[waiting][0]
        alike = waiting & (np.abs(k_read - path).max(1) < 0.01)
        lines[..., alike] = _regridding_matrix(path, samples) @ readouts[..., alike]
        waiting &= ~alike
    return lines


def _linear_phase(products: np.ndarray) -> np.ndarray:
    """Return the straight line through the phase of values along the readout."""
    position = np.arange(len(products)) - len(products) // 2
    slopes = np.linspace(-np.pi / 8, np.pi / 8, 2001)
    sums = np.exp(-1j * np.outer(slopes, position)) @ products
    best = np.abs(sums).argmax()
    return slopes[best] * position + np.angle(sums[best])


def _neighbours(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how the even lines, and how the odd lines, correlate with their next line along the readout."""
    products = (lines[..., :-1] * lines[..., 1:].conj()).sum(0)
    return products[:, ::2].sum(1), products[:, 1::2].sum(1)


def navigator_phase(navigators: np.ndarray) -> np.ndarray:
    """Return, along the readout, the phase by which the outer two of three navigators lead the middle one."""
    first, second, third = np.moveaxis(to_image(navigators, (1,)), -1, 0)
    return _linear_phase(((first + third) * second.conj()).sum(0))


def neighbour_phase(lines: np.ndarray) -> np.ndarray:
    """Return the phase by which a train's even lines lead its odd ones, from their likeness to their neighbours."""
    even, odd = _neighbours(to_image(lines, (1,)))
    return _linear_phase(even * odd.conj() / np.sqrt(np.abs(even * odd) + 1e-30)) / 2


def aligned(lines: np.ndarray, phase: np.ndarray, polarity: np.ndarray) -> np.ndarray:
    """Remove the Nyquist ghost of lines in which those of polarity 1 lead those of polarity -1 by a phase."""
    return to_kspace(to_image(lines, (1,)) * np.exp(-0.5j * np.outer(phase, polarity)), (1,))


def without_ghost(lines: np.ndarray, navigators: np.ndarray | None) -> np.ndarray:
    """Remove the ghost of lines that alternate in direction, where it is not known which of them run forwards.

    The lines' likeness to their neighbours decides the sign of the navigators' phase, and then measures what is left.
    """
    polarity = (-1) ** np.arange(lines.shape[-1])
    if navigators is not None:
        versions = [aligned(lines, sign * navigator_phase(navigators), polarity) for sign in (0, -1, 1)]
        lines = max(versions, key=lambda version: np.abs(np.add(*_neighbours(to_image(version, (1,))))).sum())
    return aligned(lines, neighbour_phase(lines), polarity)


def _sources(kspace: np.ndarray, step: int) -> np.ndarray:
    """Return each sample's neighbours on its line and on the one `step` on, as (readout, lines - step, sources)."""
    padded = np.pad(kspace, ((0, 0), (KERNEL_SAMPLES // 2,) * 2, (0, 0)))
    windows = sliding_window_view(padded, (KERNEL_SAMPLES, step + 1), (1, 2))[..., ::step]
    return np.moveaxis(windows, 0, 2).reshape(*windows.shape[1:3], -1)


def grappa(kspace: np.ndarray, acquired: np.ndarray, calibration: np.ndarray) -> np.ndarray:
    """Fill the gaps between the evenly spaced `acquired` lines (Griswold et al. 2002)."""
    step, filled = int(acquired[1] - acquired[0]), kspace.copy()
    known = _sources(calibration.astype(complex), step)
    sources = known.reshape(-1, known.shape[-1])
    normal = sources.conj().T @ sources
    normal += REGULARISATION * np.trace(normal).real / len(normal) * np.eye(len(normal))
    measured = _sources(kspace, step)[:, acquired[:-1]]
    for offset in range(1, step):
        targets = calibration[..., offset : offset + known.shape[1]].reshape(len(calibration), -1).T
        weights = np.linalg.solve(normal, sources.conj().T @ targets)
        filled[..., acquired[:-1] + offset] = np.moveaxis(measured @ weights, -1, 0)
    return filled


def combined_image(trains: Sequence[np.ndarray], matrix: tuple[int, int]) -> np.ndarray:
    """Turn the full k-space of each train into one image (Walsh et al. 2000). The result has shape (trains, x, y).

    The phase is that of the coils' strongest common mode.
    """
    images = to_image(np.stack([fit_matrix(train, matrix) for train in trains]))
    flat = np.moveaxis(images, 1, 0).reshape(images.shape[1], -1)
    modes = np.linalg.eigh(flat @ flat.conj().T)[1][:, :-13:-1]
    virtual = np.einsum("cm,tcxy->txym", modes.conj(), images)
    covariance = np.einsum("txym,txyn->xymn", virtual, virtual.conj())
    covariance = ndimage.gaussian_filter(covariance, SMOOTHING * np.array(images.shape[-2:]), axes=(0, 1))
    sensitivity = np.linalg.eigh(covariance)[1][..., -1]
    sensitivity = sensitivity * np.exp(-1j * np.angle(sensitivity[..., :1]))
    return (sensitivity.conj() * virtual).sum(-1)
