"""Refining a network's maps against the measured k-space, through the differentiable signal model.

The loss is the misfit of the simulated images, the total variation of the maps, and their distance from the network's
in units of its own uncertainty. Besides the maps, the fit finds all that `EchoFit` has, and a Nyquist ghost.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from models.mapping.echo_model import R2_OVER_R2STAR, EchoFit, fit_echo_model, relaxation_rates
from models.mapping.features import scaled
from models.mapping.field_map import blurred
from models.mapping.network import TIME_RANGE
from models.mapping.separation import phasor, power
from models.physics.differentiable import SignalModel, Spins
from models.physics.echoes import stays_distorted
from models.physics.protocol import Protocol

OVERSAMPLING = 1.5
"""The spins lie this much closer than the voxels along the phase axis."""
RATE_UNIT = 16.0
"""Rates are fitted in this many 1/s. In logarithms, total variation would shrink by raising every rate."""
REFERENCE_TIME = 0.03
"""The density is fitted as the signal after this many seconds, which a change of the rates then hardly moves."""
B1_EXPONENT = 0.7
"""The first train's echoes grow about as this power of B1."""
OUTLIER_VARIANCES = 3.0
"""A voxel's squared residual counts only logarithmically past this many variances, as that of displaced fat does."""
VARIATION_WEIGHT, DENSITY_EDGES, NETWORK_WEIGHT, B0_SMOOTHNESS, LIMIT_WEIGHT = 1.0, 2.0, 0.05, 0.02, 30.0
MOMENTUM, VARIANCE_MEMORY = 0.8, 0.95
"""These are Adam's two rates of forgetting."""
_PLANE_SCALES = torch.tensor([1.0, 4, 4])
"""A unit of a plane's slope changes it at the edge of a head about as much as a unit of its constant does."""


class Refined(NamedTuple):
    maps: Tensor
    """The relaxation times in seconds, with shape (maps, readout, phase)."""
    fields: Tensor
    """M0 in the scan's units, and B0 in Hz. The fitted B1 is left out: it also takes up the unknown slice profile."""


class _Unknown(NamedTuple):
    """A change from the start, which is smooth if it has cells."""

    leading: tuple[int, ...]
    cells: int | None
    """The independent values along a field of view. Zero means one for each spin, and None means that it is no map."""
    step: float


def _triangles(new: Tensor, old: Tensor, width: float) -> Tensor:
    """Return the (new, old) weights that resample between two sets of positions with a triangular kernel."""
    return functional.normalize((1 - (new[:, None] - old).abs() / width).clamp(min=0), 1, dim=1)


def _bumps(positions: Tensor, cells: int) -> Tensor:
    """Return overlapping Gaussian bumps that sum to one, with this many to a field of view."""
    centres = torch.arange(math.floor(positions[0] * cells) - 1, math.ceil(positions[-1] * cells) + 2)
    weights = torch.exp(-(positions[:, None] * cells - centres).square().clamp(max=20))
    return functional.normalize(weights * (weights > 1e-4), 1, dim=1)


def _squared_gradient(maps: Tensor) -> Tensor:
    """Return the squared change per voxel of (maps, x, y) on the spins' grid, summed over the maps."""
    return (maps.diff(dim=1)[:, :, 1:].square() + OVERSAMPLING**2 * maps.diff(dim=2)[:, 1:].square()).sum(0)


class _Grid:
    """The spins: the matrix's columns and finer rows, within a box around the head."""

    def __init__(self, head: Tensor) -> None:
        self.matrix, step = head.shape, 1 / head.shape[1]
        x, y = ((torch.arange(size) - size // 2) / size for size in head.shape)
        columns, rows = (head.any(axis).nonzero()[:, 0].tolist() for axis in (1, 0))
        self.columns = slice(max(0, columns[0] - 2), columns[-1] + 3)
        count = min(int(OVERSAMPLING * (rows[-1] - rows[0] + 4)) // 16 * 16 + 16, int(OVERSAMPLING * len(y)))
        self.x = x[self.columns]
        self.y = (y[rows[0]] + y[rows[-1]]) / 2 + (torch.arange(count) - (count - 1) / 2) * step / OVERSAMPLING
        self._to_spins, self._to_voxels = _triangles(self.y, y, step), _triangles(y, self.y, step)

    def on_spins(self, maps: Tensor) -> Tensor:
        return maps[..., self.columns, :] @ self._to_spins.T.to(maps.dtype)

    def on_voxels(self, maps: Tensor) -> Tensor:
        voxels = torch.zeros(len(maps), *self.matrix)
        voxels[:, self.columns] = maps @ self._to_voxels.T
        return voxels


class _Scan:
    """One slice's measured trains, and how far simulated ones lie from them."""

    def __init__(self, kspace: Tensor, protocol: Protocol, mask: Tensor) -> None:
        energy = power(kspace)
        self.acquired = (energy.mean(1, keepdim=True) > 1e-8 * energy.mean()) & (
            energy.mean(2, keepdim=True) > 1e-8 * energy.mean()
        )
        self.hybrid = torch.fft.ifft(torch.fft.ifftshift(kspace, 1), dim=1)
        self.region = torch.fft.ifftshift(mask).flatten() / mask.sum()
        # In a scan that was accelerated twofold and then filled, the polarity changes every second line.
        lines = torch.arange(protocol.matrix[1])
        polarities = torch.stack([1.0 - 2 * (lines // every % 2) for every in (1, 2)], 1)
        blips = torch.tensor([math.copysign(1, train.blip) for train in protocol.trains]).view(-1, 1, 1, 1)
        self.ghost_angles = torch.pi * blips * torch.fft.fftfreq(protocol.matrix[0]).view(-1, 1, 1) * polarities

    def misfit(self, kspace: Tensor, ghosts: Tensor) -> Tensor:
        """Each train's residual is taken over its own variance, so a scan that fits badly moves the maps little."""
        hybrid = torch.fft.ifft(torch.fft.ifftshift(kspace * self.acquired, 1), dim=1) * phasor(
            self.ghost_angles @ ghosts
        )
        residuals = torch.fft.ifft(hybrid - self.hybrid, dim=2)
        squares = (residuals.real.square() + residuals.imag.square()).flatten(1)
        variances = (squares.detach() @ self.region)[:, None]
        return OUTLIER_VARIANCES * (squares / (OUTLIER_VARIANCES * variances)).log1p().sum()


class _Problem:
    """The unknowns of one slice, and their loss."""

    def __init__(
        self, scan: _Scan, protocol: Protocol, rates: Tensor, errors: Tensor, mask: Tensor, start: EchoFit
    ) -> None:
        # B1 starts at one: the start's own has only made up for errors of the rates, and would hold them in place.
        brightness = start.density.abs() * torch.exp(B1_EXPONENT * start.log_b1 - REFERENCE_TIME * rates[0])
        self.scan, self.level = scan, float(brightness[mask].median())
        self.grid = grid = _Grid(mask | (blurred(brightness[None], 0.012)[0] > 0.15 * self.level))
        self.model = SignalModel(protocol, grid.x, grid.y)
        receive = torch.complex(*blurred(torch.stack([start.density.real, start.density.imag]) * brightness, 0.015))
        gains = grid.on_spins(start.train_gains * receive.sgn())
        self.is_later = (torch.arange(len(gains)) > 0).view(-1, 1, 1)
        self.train_logs, self.train_phases = gains.abs().clamp(0.2, 3).log() * self.is_later, gains.angle()
        self.rates, self.density = grid.on_spins(rates / RATE_UNIT), grid.on_spins(brightness / self.level)
        self.b0, self.planes = grid.on_spins(start.b0), start.planes
        self.trust = NETWORK_WEIGHT * grid.on_spins((mask + 0.01) / (errors * rates.clamp(min=8) / RATE_UNIT).square())
        self.brain = functional.normalize(grid.on_spins(mask.float()).flatten(), 1, dim=0)
        self.dephasing_phases = torch.tensor(self.model.table.phases[self.model.table.main_rows, 3:]).float()
        self.is_single = len(errors) == 1
        trains, b0_step = len(gains), 0.7 * (not stays_distorted(protocol))
        self.unknowns = {
            "rates": _Unknown((len(errors),), 0, 0.05),
            "coarse_rates": _Unknown((len(errors),), 16, 0.03),
            "density": _Unknown((), 0, 0.05),
            "coarse_density": _Unknown((), 16, 0.03),
            "b0": _Unknown((), 44, b0_step),
            "coarse_b0": _Unknown((), 16, b0_step),
            "b0_plane": _Unknown((3,), None, b0_step * (trains > 1)),
            "log_b1": _Unknown((), 3, 0.015),
            "train_logs": _Unknown((trains,), 3, 0.015),
            "train_phases": _Unknown((trains,), 7, 0.04),
            "planes": _Unknown(tuple(start.planes.shape), None, 0.02),
            "ghosts": _Unknown((2,), None, 0.05),
        }
        self.bases = {
            each.cells: (_bumps(grid.x, each.cells), _bumps(grid.y, each.cells))
            for each in self.unknowns.values()
            if each.cells
        }
        sides = {None: (), 0: self.b0.shape} | {cells: (x.shape[1], y.shape[1]) for cells, (x, y) in self.bases.items()}
        self.shapes = [(*each.leading, *sides[each.cells]) for each in self.unknowns.values()]
        self.steps = torch.cat(
            [
                torch.full(shape, each.step).flatten()
                for shape, each in zip(self.shapes, self.unknowns.values(), strict=True)
            ]
        )

    def changes(self, values: Tensor) -> dict[str, Tensor]:
        """Turn the flat vector of all unknowns into their changes by name, with maps on the spins' grid."""
        changes, parts = {}, values.split([math.prod(shape) for shape in self.shapes])
        for (name, (_, cells, _)), shape, part in zip(self.unknowns.items(), self.shapes, parts, strict=True):
            changes[name] = (
                self.bases[cells][0] @ part.view(shape) @ self.bases[cells][1].T if cells else part.view(shape)
            )
        rates = changes["rates"] + changes["coarse_rates"]
        plane = torch.tensordot(changes["b0_plane"] * _PLANE_SCALES, self.model.positions, 1)
        return changes | {
            "rates": torch.cat([R2_OVER_R2STAR * rates, rates]) if self.is_single else rates,
            "density": (self.density + changes["density"]) * (1 + changes["coarse_density"]) - self.density,
            "b0": changes["b0"] + changes["coarse_b0"] + plane,
        }

    def m0(self, changes: Mapping[str, Tensor]) -> Tensor:
        """The fitted density is a signal, so M0 makes up for a change of R2 or of B1."""
        r2 = RATE_UNIT * (self.rates[0] + changes["rates"][0])
        return (
            self.level
            * (self.density + changes["density"])
            * (REFERENCE_TIME * r2 - B1_EXPONENT * changes["log_b1"]).exp()
        )

    def loss(self, changes: Mapping[str, Tensor]) -> Tensor:
        rates, density = self.rates + changes["rates"], self.density + changes["density"]
        r2, r2star = RATE_UNIT * rates
        # A later train's gain follows the mean R2 likewise. Without that, the two would creep along a narrow valley.
        later_logs = changes["train_logs"] + changes["rates"][0].flatten() @ self.brain
        sizes = self.m0(changes) * (self.train_logs + self.is_later * later_logs).exp()
        phases = self.train_phases + changes["train_phases"]
        parts = sizes * torch.stack([phases.cos(), phases.sin()])
        spins = Spins(parts, r2, r2star - r2, self.b0 + changes["b0"], changes["log_b1"])
        # A plane of B0 moves the images. It leaves the echoes' phases alone, since those fit already.
        planes = self.planes + (changes["planes"] - self.dephasing_phases * changes["b0_plane"]) * _PLANE_SCALES
        relative = density / (density.flatten() @ self.brain)
        return (
            self.scan.misfit(self.model(spins, planes), changes["ghosts"])
            + VARIATION_WEIGHT
            * (_squared_gradient(torch.cat([rates, DENSITY_EDGES * relative[None]])) + 1e-3).sqrt().sum()
            + (self.trust * changes["rates"].square()).sum()
            + B0_SMOOTHNESS * _squared_gradient(changes["b0"][None]).sum()
            + LIMIT_WEIGHT * (density.clamp(max=0).square().sum() + (rates - 0.08).clamp(max=0).square().sum())
        )


def _minimised(problem: _Problem, steps: int) -> dict[str, Tensor]:
    """Run Adam with a step size for each unknown, which `torch.optim` offers only per tensor."""
    values, momentum, variance = torch.zeros(3, len(problem.steps)).unbind()
    for step in range(1, steps + 1):
        trial = values.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(problem.loss(problem.changes(trial)), trial)
        momentum = momentum.lerp(gradient, 1 - MOMENTUM)
        variance = variance.lerp(gradient.square(), 1 - VARIANCE_MEMORY)
        schedule = min(1, step / 3, 2 * (1 - (step - 1) / steps))
        unbiased = math.sqrt(1 - VARIANCE_MEMORY**step) / (1 - MOMENTUM**step)
        values = values - schedule * unbiased * problem.steps * momentum / (variance.sqrt() + 1e-8)
    return problem.changes(values)


@torch.inference_mode(False)
@torch.enable_grad()
def refine(
    kspace: Tensor, protocol: Protocol, maps: Mapping[str, Tensor], errors: Tensor, mask: Tensor, steps: int
) -> Refined:
    """Fit one slice's maps, in seconds by name, to its (trains, readout, phase) k-space. All tensors are on the CPU.

    `errors` is the relative size of each map's error, and `mask` marks the brain. A slice with too little tissue
    for a fit keeps its maps, and its fields are zero.
    """
    mask = mask.clone()
    start = fit_echo_model(kspace, protocol, maps, mask)
    if start.misfit is None:
        return Refined(torch.stack(list(maps.values())), torch.zeros(2, *mask.shape))
    measured = scaled(kspace[None])[0]
    problem = _Problem(_Scan(measured, protocol, mask), protocol, relaxation_rates(maps), errors, mask, start)
    changes = _minimised(problem, steps)
    m0 = problem.m0(changes).clamp(min=0.01 * problem.level)
    others = torch.stack([torch.ones_like(m0), problem.b0 + changes["b0"]])
    sums = problem.grid.on_voxels(m0 * torch.cat([RATE_UNIT * (problem.rates + changes["rates"]), others]))
    r2, r2star, _, b0 = sums / sums[2].clamp(min=1e-12)
    rates = {"t2": r2, "t2star": r2star}
    times = 1 / torch.stack([rates[name] for name in maps]).clamp(1 / TIME_RANGE[1], 1 / TIME_RANGE[0])
    unit = kspace[:, 1:, 2:].abs().max() / measured.abs().max()
    return Refined(times, torch.stack([sums[2] * unit, b0]))
