"""The signal of a still object as a differentiable function of its maps, for fitting them to a scan.

The pathways, their flip-angle factors and the slice profile are those of `signal.simulate`. For speed it leaves out
weak pathways and the time within a line, and lets T2' act through a whole train as it does at the pathway's echo.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from models.physics.echoes import main_echoes
from models.physics.encoding import Encoding
from models.physics.pathways import Pathways, expand
from models.physics.protocol import Protocol
from models.physics.slice_profile import slice_layers
from models.physics.sums import power_sums, wave_sums

TIME_BANDWIDTH = 4.0
"""Scans do not state their pulses' shape, so this typical one is assumed."""
T1 = 1.2
"""T1 hardly acts within a shot, so this many seconds are assumed everywhere."""
WEAK = 0.025
"""Pathways under this share of the strongest are left out."""
REACH = 0.68
"""So are those whose echo lies further from the centre of k-space than this share of its width."""
NEAR_SPIN_ECHO = 0.004
"""An echo within this many seconds of its spin echo has as much T2' decay on one side as on the other."""
ALIASING_TIME = 0.05
"""This typical dephasing time only keeps the sixth powers of the aliasing term near one."""
_LOG_B1 = np.log([0.7, 0.85, 1.0, 1.15, 1.3])


@dataclass(frozen=True)
class PathwayTable:
    """The pathways of all trains, as they stand at the centre of their train's first line."""

    logs: np.ndarray
    """The log amplitude is this (pathways, 6) matrix times (1, ln B1, ln^2 B1, R2, R2', aliasing)."""
    phases: np.ndarray
    """The phase is this (pathways, 4) matrix times (1, x, y, B0), with x and y in fields of view and B0 in Hz."""
    exponents: np.ndarray
    """Each pathway's states as a sum of its train's main echoes' states, with shape (pathways, main echoes)."""
    main_rows: np.ndarray
    """The row of each main echo."""
    groups: np.ndarray
    """Each pathway's group. Those of one group share a train, and the sign with which T2' acts through it."""
    group_trains: np.ndarray
    group_signs: np.ndarray


def _profile_amplitudes(protocol: Protocol, pathways: Pathways, time_bandwidth: float | None) -> np.ndarray:
    """Return each pathway's complex amplitude summed over the slice, with shape (B1 values, pathways)."""
    b1 = np.exp(_LOG_B1)
    layers = slice_layers(protocol, time_bandwidth, dephased=False, b1=b1)
    flips = layers.flips[..., : pathways.states.shape[1]].reshape(len(layers.weights) * len(b1), -1)
    available = [np.ones(len(flips))]
    for flip, gap in zip(flips.T[:-1], np.diff([pulse.time for pulse in protocol.pulses]), strict=False):
        available.append(1 + (available[-1] * np.cos(flip) - 1) * np.exp(-gap / T1))
    amplitudes = pathways.flip_factors(flips) * np.array(available)[pathways.origin].T
    twists = np.exp(1j * np.outer(np.outer(layers.twists, b1**2), pathways.twist))
    summed = np.tensordot(layers.weights, (amplitudes * twists).reshape(len(layers.weights), len(b1), -1), 1)
    return summed * pathways.constant * np.exp(-pathways.stored_time / T1)


@lru_cache(16)
def pathway_table(protocol: Protocol, time_bandwidth: float | None = TIME_BANDWIDTH) -> PathwayTable:
    main, encoding = main_echoes(protocol), Encoding(protocol)
    logs: list[list[np.ndarray]] = []
    phases, exponents, main_rows, groups = [], [], np.zeros(len(main), int), []
    for number, train in enumerate(protocol.trains):
        pathways = expand(protocol, train, encoding)
        amplitudes = _profile_amplitudes(protocol, pathways, time_bandwidth)
        nominal, half_readout = amplitudes[len(_LOG_B1) // 2], (train.samples - 1) / 2 * train.dwell
        k = (pathways.k + np.array([train.trajectory()[..., 0].mean(), 0])) * protocol.field_of_view
        echo_line = -pathways.k[:, 1] / train.blip if train.blip else np.zeros(len(k))
        offsets = np.abs([k[:, 0] / train.samples, echo_line / train.lines - 0.5]).max(0)
        own = [n for n, echo in enumerate(main) if echo.train == number]
        states = np.array([main[n].states for n in own]).reshape(len(own), pathways.states.shape[1])
        signs = {int(np.sign(main[n].dephasing_time)) * (abs(main[n].dephasing_time) > NEAR_SPIN_ECHO) for n in own}
        for path in np.flatnonzero((np.abs(nominal) > WEAK * np.abs(nominal).max(initial=0)) & (offsets < REACH)):
            dephasing = pathways.dephasing_time[path] + half_readout
            to_echo = echo_line[path].clip(0, train.lines - 1) * train.line_time
            slope = np.clip((dephasing + to_echo) / (2 * NEAR_SPIN_ECHO), -1, 1)
            sign = min(sorted(signs or {0}), key=lambda sign: abs(sign - slope))
            in_b1 = np.polynomial.polynomial.polyfit(_LOG_B1, np.log(np.abs(amplitudes[:, path]) + 1e-6), 2)
            lasting = abs(dephasing + to_echo) - sign * to_echo
            main_rows[[n for n in own if main[n].states == tuple(pathways.states[path])]] = len(logs)
            logs.append(
                [
                    *in_b1,
                    -pathways.transverse_time[path] - half_readout,
                    -lasting,
                    -(((dephasing + to_echo) / ALIASING_TIME) ** 6),
                ]
            )
            phases.append([np.angle(nominal[path]), *(-2 * np.pi * np.append(k[path], dephasing))])
            exponents.append(np.zeros(len(main)))
            exponents[-1][own] = np.linalg.lstsq(states.T, pathways.states[path])[0]
            groups.append((number, sign))
    distinct, group_of = np.unique(groups, axis=0, return_inverse=True)
    return PathwayTable(np.array(logs), np.array(phases), np.array(exponents), main_rows, group_of, *distinct.T)


class Spins(NamedTuple):
    """Maps on the model's grid, with shape (x, y)."""

    density: Tensor
    """M0, with a real and an imaginary part for each train: the shape is (2, trains, x, y)."""
    r2: Tensor
    r2_prime: Tensor
    """Both rates are in 1/s."""
    b0: Tensor
    """The off-resonance in Hz."""
    log_b1: Tensor


class SignalModel:
    """The k-space of spins on a rectangular grid, whose positions `x` and `y` are in fields of view from the centre.

    The grid must be finer than the matrix by about half along y, or the outer echoes alias.
    """

    def __init__(self, protocol: Protocol, x: Tensor, y: Tensor, time_bandwidth: float | None = TIME_BANDWIDTH) -> None:
        self.protocol, self.table, self.y = protocol, pathway_table(protocol, time_bandwidth), y
        self.positions = torch.stack([torch.ones(len(x), len(y)), *torch.meshgrid(x, y, indexing="ij")])
        table, trains = self.table, [protocol.trains[number] for number in self.table.group_trains]
        self._logs, self._phases, self._exponents, self._signs = (
            torch.tensor(each, dtype=torch.float32)
            for each in (table.logs, table.phases, table.exponents, table.group_signs[:, None, None])
        )
        steps = [(train.line_time, train.blip * protocol.field_of_view[1]) for train in trains]
        self._line_times, self._blips = torch.tensor(steps, dtype=torch.float32).T[..., None, None]
        area = float((x[1] - x[0]) * (y[1] - y[0])) * protocol.matrix[0] * protocol.matrix[1]
        self._readouts = []
        for train in protocol.trains:
            along = (
                (torch.arange(train.samples) - (train.samples - 1) / 2) * train.read_step * protocol.field_of_view[0]
            )
            self._readouts.append(area * torch.exp(-2j * torch.pi * torch.outer(along, x)))

    def __call__(self, spins: Spins, planes: Tensor) -> Tensor:
        """Return complex k-space of shape (trains, readout, phase), whose image is in units of M0.

        `planes` gives each main echo a further phase, and phase slopes along x and y in radians per field of view.
        Every other pathway takes the sum of these that its states are of the main echoes' states.
        """
        shape, phases = spins.r2.shape, self._phases + functional.pad(self._exponents @ planes, (0, 1))
        logs = functional.pad(self._logs, (0, 3))
        turns = torch.cat([phases[:, :1], torch.zeros(len(phases), 5), phases[:, 1:]], 1) / (2 * torch.pi)
        ones, x, y = self.positions
        # Where B0 winds a pathway faster than the grid resolves, it has left k-space, and must not alias back in.
        along_x, along_y = torch.gradient(spins.b0.detach())
        aliasing = ((2 * along_x) ** 6 + (1.7 * along_y) ** 6).clamp(max=1e15) * ALIASING_TIME**6
        maps = torch.stack(
            [ones, spins.log_b1, spins.log_b1.square(), spins.r2, spins.r2_prime, aliasing, x, y, spins.b0]
        )
        a, b = wave_sums(logs, turns, maps.flatten(1), self.table.groups).unflatten(2, shape)
        real, imaginary = spins.density[:, self.table.group_trains]
        starts = torch.stack([a * real - b * imaginary, a * imaginary + b * real])
        decays = -self._line_times * (spins.r2 + self._signs * spins.r2_prime)
        turns = -2 * torch.pi * (self._line_times * spins.b0 + self._blips * self.y)
        most_lines = max(train.lines for train in self.protocol.trains)
        sums = power_sums(starts.flatten(1, 2), torch.stack([decays, turns]).flatten(1, 2), most_lines)
        sums, trains = sums.view(len(a), shape[0], most_lines), []
        for number, (train, readout) in enumerate(zip(self.protocol.trains, self._readouts, strict=True)):
            columns = sums[self.table.group_trains == number, :, : train.lines].sum(0)
            lines = readout @ columns * torch.exp(-1j * torch.tensor(train.receiver_phases))
            (left, right), (low, high) = (
                (size // 2 - own // 2, size - size // 2 - own + own // 2)
                for size, own in zip(self.protocol.matrix, lines.shape, strict=True)
            )
            trains.append(functional.pad(lines if train.blip >= 0 else lines.flip(1), (low, high, left, right)))
        return torch.stack(trains)
