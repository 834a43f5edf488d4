"""The check of a result: each main echo is simulated from the maps, and compared with the measured one.

Within its window of k-space, echo j of train t shows the object at low resolution, as

    M(r) G_t(r) A_j(B1) exp(-TE_j R2(r) - |tau_j| R2'(r)) exp(-2 pi i B0(r) tau_j + i (a_j + b_j x + c_j y)).

The rates are the result's. The rest is fitted: a complex density M, a smooth gain G for each later train, one B1,
B0 where the protocol encodes it, and a plane of phase for each echo, which motion and gradient errors leave.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from models.mapping.features import scaled, tissue_level
from models.mapping.field_map import at_true_places, blurred, field_map, follow_field
from models.mapping.network import TYPICAL
from models.mapping.separation import carriers, echo_window, phasor, power, separate, to_image, to_kspace
from models.physics.differentiable import pathway_table
from models.physics.echoes import main_echoes, stays_distorted
from models.physics.protocol import Protocol

TISSUE = 0.35
"""Voxels count towards the misfit where their echoes have this share of the tissue's brightness."""
MIN_VOXELS = 200
R2_OVER_R2STAR = 0.75
TRAIN_GAIN_WIDTH = 0.08
"""The gain of a later train is smooth over this share of the field of view."""
_TRIED_LOG_B1 = np.log([0.65, 0.8, 0.9, 1.0, 1.1, 1.2, 1.35])
_ZERO_FILLING = 4


@dataclass(frozen=True)
class EchoFit:
    """The fit to one slice. Its maps have the shape (readout, phase), and lie where the result's do."""

    misfit: float | None
    """The median, over tissue, of the share of the echoes that is neither explained nor noise. None without tissue."""
    field_variation_hz: float
    """The median distance of B0 from a plane in tissue. It is zero where the protocol does not encode B0."""
    density: Tensor
    """The complex M, in the units of `scaled` k-space."""
    train_gains: Tensor
    planes: Tensor
    """Each main echo's phase, and its slopes along x and y in radians per field of view, with shape (echoes, 3)."""
    b0: Tensor
    log_b1: float


def relaxation_rates(maps: Mapping[str, Tensor]) -> Tensor:
    """Return R2 and R2* in 1/s from maps in seconds. One that is missing hardly acts, and follows from the other."""
    rates = {name: 1 / times.where(times > 0, TYPICAL) for name, times in maps.items()}
    r2 = rates["t2"] if "t2" in rates else R2_OVER_R2STAR * rates["t2star"]
    return torch.stack([r2, rates.get("t2star", r2 / R2_OVER_R2STAR)])


def _smoothed(values: Tensor, width: float) -> Tensor:
    return torch.complex(blurred(values.real, width), blurred(values.imag, width))


def _best_planes(products: Tensor) -> Tensor:
    """Return the plane of phase that best matches each of the (echoes, x, y) images, as `EchoFit.planes`."""
    x, y = ((torch.arange(size) - size // 2) / size for size in products.shape[1:])
    slopes = 2 * torch.pi * torch.arange(-14 * _ZERO_FILLING, 14 * _ZERO_FILLING + 1) / _ZERO_FILLING
    along_x, along_y = (torch.exp(-1j * torch.outer(slopes, axis[::2])) for axis in (x, y))
    best = power(along_x @ products[:, ::2, ::2] @ along_y.T).flatten(1).argmax(1)
    planes = torch.stack([0 * best, slopes[best // len(slopes)], slopes[best % len(slopes)]], 1)
    basis = torch.stack([torch.ones(len(x), len(y)), *torch.meshgrid(x, y, indexing="ij")]).flatten(1)
    left = products * carriers(-planes[:, 1:] / (2 * torch.pi), products.shape)
    planes[:, 0] = left.sum((1, 2)).angle()
    left = (left * torch.exp(-1j * planes[:, :1, None])).flatten(1)
    normal = (power(left).sqrt()[:, None] * basis) @ basis.T
    return planes + torch.linalg.solve(normal + 1e-9 * torch.eye(3), left.imag @ basis.T)


def _phasors(planes: Tensor, shape: torch.Size) -> Tensor:
    return torch.exp(1j * planes[:, :1, None]) * carriers(planes[:, 1:] / (2 * torch.pi), shape)


def _off_plane(field: Tensor, tissue: Tensor) -> float:
    points = torch.cat([tissue.nonzero() / len(field), torch.ones(int(tissue.sum()), 1)], 1)
    plane = torch.linalg.solve(points.T @ points + 1e-4 * torch.eye(3), points.T @ field[tissue])
    return float((field[tissue] - points @ plane).abs().median())


def noise_power(kspace: Tensor) -> Tensor:
    """Return the power of the noise in a voxel of each train's image, from the darkest parts of those images."""
    patches = torch.nn.functional.avg_pool2d(power(to_image(kspace)), 8).flatten(1)
    return patches.quantile(0.1, dim=1) * 1.15  # That quantile of means of 64 voxels lies this much below their mean.


def fit_echo_model(
    kspace: Tensor, protocol: Protocol, maps: Mapping[str, Tensor], mask: Tensor, b0: Tensor | None = None
) -> EchoFit:
    """Fit one slice's (trains, readout, phase) k-space, given its maps in seconds by name, where `mask` has a result.

    `b0` is a field map in Hz to start from. By default it comes from the phase between the echoes.
    """
    main, table, kspace = main_echoes(protocol), pathway_table(protocol), scaled(kspace[None])
    trains, echoes = torch.tensor([echo.train for echo in main]), separate(kspace, protocol).echoes
    level = tissue_level(power(echoes).mean(1, keepdim=True).sqrt()).clamp(min=1e-12)
    b0 = field_map(kspace, echoes, level, protocol)[0, 0] if b0 is None else b0
    echo_times, dephasing, phases = torch.tensor([(e.echo_time, e.dephasing_time, e.phase) for e in main]).T[
        ..., None, None
    ]
    followed = follow_field(kspace, b0[None, None], protocol)
    plain = followed.echoes * carriers(-torch.tensor([echo.position for echo in main]), kspace.shape)
    measured, sampled = (
        (at_true_places(plain, followed.moved) * followed.stretch)[0] * phasor(-phases),
        followed.sampled[0],
    )

    window = echo_window(torch.zeros(2), kspace.shape, protocol)
    r2, r2star = relaxation_rates(maps)
    decays = torch.exp(-echo_times * r2 - dephasing.abs() * (r2star - r2))
    seen = to_image(to_kspace(torch.cat([decays, torch.ones_like(decays[:1])]) * (mask + 0.01)) * window).real
    decays = (seen[:-1] / seen[-1].clamp(min=0.005)).clamp(1e-4, 1) * (sampled + 1e-3)
    brightness = power(measured).mean(0).sqrt()
    tissue = mask & (brightness > TISSUE * level[0, 0])

    tried = torch.tensor(
        np.exp(np.vander(_TRIED_LOG_B1, 3, increasing=True) @ table.logs[table.main_rows, :3].T)
    ).float()
    ratios = (power(measured).sqrt() * mask).sum((1, 2)) / (decays * brightness * mask).sum((1, 2)).clamp(min=1e-12)
    same_train = (trains[:, None] == trains).float()
    logs = (ratios.clamp(min=1e-12) / tried).log()
    best = int((logs - logs @ same_train / same_train.sum(0)).square().sum(1).argmin())
    expected = tried[best, :, None, None] * decays

    strongest = int(power(measured).sum((1, 2)).argmax())
    by_train = (torch.arange(len(protocol.trains))[:, None] == trains).float()
    density, gains = (
        measured[strongest] / expected[strongest].clamp(min=0.1 * expected[strongest].mean()),
        torch.ones_like(kspace[0]),
    )
    planes = _best_planes(measured * measured[strongest].conj() * (mask + 0.05))
    measured, model = measured * _phasors(-planes, measured.shape), expected + 0j
    for _ in range(3):
        if len(protocol.trains) > 1:
            products = torch.tensordot(by_train + 0j, measured * (expected * density).conj() * (mask + 0.05), 1)
            norms = blurred(torch.tensordot(by_train, power(expected * density) * (mask + 0.05), 1), TRAIN_GAIN_WIDTH)
            gains = _smoothed(products, TRAIN_GAIN_WIDTH) / norms.clamp(min=1e-20)
            gains = gains / torch.where(gains[0].abs() > 1e-6, gains[0], 1)
            model = expected * gains[trains]
        weights = power(model)
        density = (measured * model.conj()).sum(0) / (weights.sum(0) + 1e-3 * weights.sum(0).median())
        if not stays_distorted(protocol):  # One step of Newton's method for the B0 of each voxel.
            offsets = dephasing - (weights * dephasing).sum(0) / weights.sum(0).clamp(min=1e-20)
            slope = (offsets * (measured * (model * density).conj()).imag).sum(0)
            curvature = (offsets.square() * weights).sum(0) * power(density)
            step = (-slope / (curvature + 0.02 * curvature.mean() + 1e-30) / (2 * torch.pi)).clamp(-4, 4)
            b0, measured = b0 + step, measured * phasor(2 * torch.pi * dephasing * step)
    density = (measured * model.conj()).sum(0) / (weights.sum(0) + 1e-3 * weights.sum(0).median())
    if tissue.sum() < MIN_VOXELS:
        return EchoFit(None, 0.0, density, gains, planes, b0, float(_TRIED_LOG_B1[best]))

    # Each echo counts alike, however weak, unless noise drowns it.
    noise = (noise_power(kspace[0]) * window.square().mean())[trains, None]
    observed, left = power(measured)[:, tissue], power(measured - model * density)[:, tissue]
    share = 1 / (observed.mean(1, keepdim=True) + 10 * noise)
    unexplained = (share * (left - noise * (1 - weights / weights.sum(0))[:, tissue])).sum(0) / (share * observed).sum(
        0
    )
    misfit = float(unexplained.median().clamp(min=0).sqrt())
    return EchoFit(misfit, _off_plane(b0, tissue), density, gains, planes, b0, float(_TRIED_LOG_B1[best]))
