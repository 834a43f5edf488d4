"""From a scanner's coils to a few virtual ones with white noise, and their sensitivities by ESPIRiT.

ESPIRiT is the method of Uecker et al., Magnetic Resonance in Medicine 71:990 (2014).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from models.kspace import to_kspace
from models.raw.slices import Lines, RawSlice

MAX_VIRTUAL_COILS = 12
CALIBRATION_SIZE = 24
"""At most this many central samples and lines are used."""
KERNEL = 6
SIGNAL_FLOOR = 0.005
"""Singular values below this share of the greatest, or within the noise, belong to the null space."""
GRID = 40
"""Sensitivities are smooth, so they are computed at this many points a side and then interpolated."""
LEAST_EIGENVALUE = 0.9
"""Where the greatest eigenvalue is lower, the calibration shows no object."""


def noise_variance(lines: Lines) -> float:
    """Estimate the noise of one value where no noise scan says it, from the corners of k-space.

    What signal is left there lies in a few combinations of the coils, which the median eigenvalue passes over.
    """
    outer_lines = np.argsort(-np.abs(lines.frequencies))[: max(4, len(lines.frequencies) // 4)]
    kspace = np.fft.fft(lines.values[..., outer_lines].astype(complex), axis=1, norm="ortho")
    power = np.square(np.abs(kspace)).sum((0, 2))
    measured = np.flatnonzero(power > 0.2 * np.median(power))  # An asymmetric echo leaves some samples empty.
    outer = measured[np.argsort(-np.abs(np.fft.fftfreq(len(power))[measured]))[: len(power) // 4]]
    values = kspace[:, outer].reshape(len(kspace), -1)
    variance = np.median(np.linalg.eigvalsh(values @ values.conj().T)) / max(1, values.shape[1])
    return float(max(variance, 1e-10 * power.max() / kspace[:, 0].size, 1e-60))


def whitening(covariance: np.ndarray) -> np.ndarray:
    """Return the matrix W with W C W^H = 1. A dead coil is not amplified without bound."""
    variances, axes = np.linalg.eigh(covariance)
    return np.asarray((axes / np.sqrt(np.maximum(variances, 1e-4 * variances.max()))).conj().T)


def _central_kspace(calibration: Lines) -> np.ndarray:
    """Return the middle of the calibration lines, with shape (coils, samples, lines)."""
    nearest = np.sort(np.argsort(np.abs(calibration.frequencies + 0.25))[:CALIBRATION_SIZE])
    rows = calibration.values.shape[1]
    first = max(0, rows // 2 - CALIBRATION_SIZE // 2)
    return np.asarray(
        to_kspace(calibration.values[..., nearest], (1,))[:, first : first + CALIBRATION_SIZE] / rows**0.5
    )


def _waves(frequencies: Tensor, size: int) -> Tensor:
    """Return exp(2 pi i k x) at `GRID` points from the first voxel of an axis to its last, as (points, frequencies)."""
    positions = (torch.linspace(0, size - 1, GRID) - size // 2) / size
    return torch.exp(2j * torch.pi * torch.outer(positions, frequencies.float()))


def _espirit(kspace: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return the leading eigenvector, as (GRID, GRID, coils), and its eigenvalue. The noise must have unit variance."""
    coils, side = len(kspace), min(KERNEL, min(kspace.shape[1:]) // 2)
    patches = kspace.unfold(1, side, 1).unfold(2, side, 1).permute(0, 3, 4, 1, 2).reshape(coils * side**2, -1)
    vectors, singular_values, _ = torch.linalg.svd(patches, full_matrices=False)
    noise_edge = 1.2 * sum(size**0.5 for size in patches.shape)  # Marchenko and Pastur's, with a margin.
    signal = vectors[:, singular_values > max(noise_edge, SIGNAL_FLOOR * float(singular_values[0]))]
    projector = (signal @ signal.mH).reshape(coils, side, side, coils, side, side)
    offsets = torch.arange(side)
    across, along = (_waves((offsets[:, None] - offsets).flatten(), size) for size in shape)
    by_offsets = projector.permute(0, 3, 1, 4, 2, 5).reshape(coils, coils, side**2, side**2)
    operators = (across @ by_offsets @ along.T).permute(2, 3, 0, 1) / side**2
    eigenvalues, eigenvectors = torch.linalg.eigh(operators)
    return eigenvectors[..., -1], eigenvalues[..., -1]


def _blurred_images(kspace: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return the coils' images at the points of the grid, free of ringing, as (GRID, GRID, coils)."""
    energy = kspace.abs().square().sum(0)
    transforms = []
    for profile, size in zip((energy.sum(1), energy.sum(0)), shape, strict=True):
        frequencies = torch.arange(len(profile)) - profile.argmax()
        transforms.append(_waves(frequencies, size) * torch.exp(-0.5 * (7 * frequencies / len(profile)) ** 2))
    return (transforms[0] @ kspace @ transforms[1].T).permute(1, 2, 0)


def fine_maps(coarse: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return sensitivities of shape (coils, readout, phase). Their norm is one in the object and zero outside."""
    fine = functional.interpolate(coarse[None], shape, mode="bilinear", align_corners=True)[0]
    real, imaginary = fine[:-1].chunk(2)
    scale = (fine[-1] > LEAST_EIGENVALUE) * (fine[:-1].square().sum(0) + 1e-12).rsqrt()
    return torch.complex(real * scale, imaginary * scale)


@dataclass(frozen=True)
class VirtualCoils:
    """The coils of one slice. It is small enough to be kept for every slice of a scan."""

    mixing: np.ndarray
    """From the scanner's coils to the virtual ones, whose noise is white with unit variance."""
    unmixing: np.ndarray
    coarse: Tensor
    """The real and the imaginary parts of the sensitivities, and then the eigenvalue, each on the grid."""
    shape: tuple[int, int]

    def shading(self, maps: Tensor) -> Tensor:
        """Return the factor that turns an image of the virtual coils into the root sum of squares of the scanner's.

        Whitening weights the coils anew, which would otherwise shade the image.
        """
        unmixed = torch.from_numpy(np.linalg.qr(self.unmixing, "r")).to(maps) @ maps.flatten(1)
        return torch.view_as_real(unmixed).square().sum(0).sum(-1).sqrt().reshape(maps.shape[1:])


def virtual_coils(raw: RawSlice, whitener: np.ndarray) -> VirtualCoils:
    """Whiten and compress the coils, and find their sensitivities from the slice's calibration lines."""
    shape = raw.image.values.shape[1], raw.size
    if len(whitener) == 1:
        return VirtualCoils(whitener, np.linalg.inv(whitener), torch.tensor([1.0, 0, 1])[:, None, None], shape)
    white = np.tensordot(whitener, _central_kspace(raw.calibration), 1)
    compression = np.linalg.svd(white.reshape(len(white), -1), full_matrices=False)[0][:, :MAX_VIRTUAL_COILS].conj().T
    kspace = torch.from_numpy(np.tensordot(compression, white, 1)).to(torch.complex64)
    vectors, eigenvalues = _espirit(kspace, shape)
    # An eigenvector has no phase of its own. That of the blurred images makes the maps smooth enough to interpolate.
    vectors = vectors * torch.exp(1j * (vectors.conj() * _blurred_images(kspace, shape)).sum(-1, keepdim=True).angle())
    coarse = torch.cat([vectors.real, vectors.imag, eigenvalues[..., None]], -1).permute(2, 0, 1).contiguous()
    return VirtualCoils(compression @ whitener, np.linalg.solve(whitener, compression.conj().T), coarse, shape)
