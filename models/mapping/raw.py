"""From raw multi-coil EPI to one complex image. k-space has the shape (coils, readout, phase)."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from models.kspace import to_image, to_kspace

KERNEL_SAMPLES = 5
REGULARISATION = 1e-4
SMOOTHING = 0.025
"""Of the coils' sensitivities, as a share of the field of view."""


def _linear_phase(products: np.ndarray) -> np.ndarray:
    """The straight line through the phase of values along the readout."""
    position = np.arange(len(products)) - len(products) // 2
    slopes = np.linspace(-np.pi / 8, np.pi / 8, 2001)
    sums = np.exp(-1j * np.outer(slopes, position)) @ products
    best = np.abs(sums).argmax()
    return slopes[best] * position + np.angle(sums[best])


def _neighbours(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Along the readout, how each even line correlates with the next, and each odd line."""
    products = (lines[..., :-1] * lines[..., 1:].conj()).sum(0)
    return products[:, ::2].sum(1), products[:, 1::2].sum(1)


def without_ghost(lines: np.ndarray, navigators: np.ndarray | None) -> np.ndarray:
    """Undo the shift between lines of opposite polarity. `lines` are those acquired, in their order.

    Three navigators of alternating polarity measure it. Files do not say which lines run forwards, so the lines'
    likeness to their neighbours decides the sign, and then measures what is left.
    """
    hybrid, polarity = to_image(lines, (1,)), (-1) ** np.arange(lines.shape[-1])
    if navigators is not None:
        first, second, third = np.moveaxis(to_image(navigators, (1,)), -1, 0)
        phase = _linear_phase(((first + third) * second.conj()).sum(0))
        versions = [hybrid * np.exp(0.5j * sign * np.outer(phase, polarity)) for sign in (0, 1, -1)]
        hybrid = max(versions, key=lambda version: np.abs(np.add(*_neighbours(version))).sum())
    even, odd = _neighbours(hybrid)
    left = _linear_phase(even * odd.conj() / np.sqrt(np.abs(even * odd) + 1e-30))
    return to_kspace(hybrid * np.exp(-0.25j * np.outer(left, polarity)), (1,))


def _sources(kspace: np.ndarray, step: int) -> np.ndarray:
    """For each sample, its neighbours on its own line and on the line `step` on: (readout, lines - step, sources)."""
    padded = np.pad(kspace, ((0, 0), (KERNEL_SAMPLES // 2,) * 2, (0, 0)))
    windows = sliding_window_view(padded, (KERNEL_SAMPLES, step + 1), (1, 2))[..., ::step]
    return np.moveaxis(windows, 0, 2).reshape(*windows.shape[1:3], -1)


def grappa(kspace: np.ndarray, acquired: np.ndarray, calibration: np.ndarray) -> np.ndarray:
    """Griswold et al. 2002: fill the gaps between the evenly spaced `acquired` lines."""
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


def combined(images: np.ndarray) -> np.ndarray:
    """Walsh et al. 2000, for images (trains, coils, x, y). The phase is that of the coils' strongest common mode."""
    flat = np.moveaxis(images, 1, 0).reshape(images.shape[1], -1)
    modes = np.linalg.eigh(flat @ flat.conj().T)[1][:, :-13:-1]
    virtual = np.einsum("cm,tcxy->txym", modes.conj(), images)
    covariance = np.einsum("txym,txyn->xymn", virtual, virtual.conj())
    covariance = ndimage.gaussian_filter(covariance, SMOOTHING * np.array(images.shape[-2:]), axes=(0, 1))
    sensitivity = np.linalg.eigh(covariance)[1][..., -1]
    sensitivity = sensitivity * np.exp(-1j * np.angle(sensitivity[..., :1]))
    return (sensitivity.conj() * virtual).sum(-1)
