"""The MR signal of a phantom: the sum over spins of m exp(-2 pi i (k . r + B0 t))."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy.interpolate import BarycentricInterpolator

from models.physics import kernel
from models.physics.encoding import STILL, Encoding, Motion
from models.physics.pathways import Pathways, expand
from models.physics.protocol import Protocol, Train, UnsupportedSequenceError
from models.physics.slice_profile import slice_layers

MAX_TERMS = 36
"""The Taylor series for the time within a line has at most this many terms."""
B1_VALUES = 17
"""The slice profile is tabulated at this many values of B1."""
NEGLIGIBLE = 1e-4
"""By default, pathways this much weaker than the strongest are dropped."""


@dataclass(frozen=True)
class Phantom:
    """The object that is scanned, as maps indexed [readout, phase] that span the field of view.

    A voxel is a point at index - N // 2. Times are in seconds and phases in radians. A number stands for a uniform map.
    """

    m0: np.ndarray
    t1: np.ndarray | float
    t2: np.ndarray | float
    t2_prime: np.ndarray | float = math.inf
    b0: np.ndarray | float = 0.0
    """The off-resonance in Hz."""
    b1: np.ndarray | float = 1.0
    """The factor on all flip angles."""
    receive_phase: np.ndarray | float = 0.0
    b0_across: np.ndarray | float = 0.0
    """The change of B0 over one slice thickness, in Hz."""


@dataclass(frozen=True)
class Conditions:
    """The circumstances of a scan that its protocol does not state."""

    motion: Motion = STILL
    time_bandwidth: float | None = None
    """The time-bandwidth product of the sinc pulses. None gives an ideal slice profile."""
    repetition_time: float | None = None
    """The seconds between shots, which set the steady state. With None, the spins start relaxed."""
    shift_errors: np.ndarray | None = None
    """A further (k_read, k_phase) after each pulse that only one train sees, with shape (trains, pulses, 2)."""


IDEAL = Conditions()


@dataclass(frozen=True)
class _Spins:
    """The voxels of a phantom that hold signal, listed column by column. A column has one readout position."""

    table: np.ndarray
    """The shape is (9, spins), with the rows that `kernel` names."""
    bounds: np.ndarray
    """Column c holds the spins from bounds[c] to bounds[c + 1]."""
    x: np.ndarray
    """The readout position of each column in metres."""
    nyquist: np.ndarray
    """The largest (k_read, k_phase) that the phantom's grid resolves."""


def simulate(
    protocol: Protocol, phantom: Phantom, conditions: Conditions = IDEAL, exact: bool = False
) -> list[np.ndarray]:
    """Return the signal of each train, as a complex (lines, samples) array in the order of acquisition.

    The default leaves out negligible pathways and those crushed beyond what the phantom's grid resolves,
    which on a grid would alias back in. `exact` keeps them all, and sums its series to single precision.
    """
    if not phantom.m0.any():
        return [np.zeros((train.lines, train.samples), np.complex64) for train in protocol.trains]
    spins = _list_spins(phantom, protocol.field_of_view)
    times = [pulse.time for pulse in protocol.pulses]
    if conditions.repetition_time and conditions.repetition_time <= protocol.trains[-1].end - times[0]:
        raise UnsupportedSequenceError("the repetition time is shorter than the sequence")
    gaps = np.diff([*times, times[0] + (conditions.repetition_time or 1e3)])
    b1 = np.linspace(spins.table[kernel.B1].min(), spins.table[kernel.B1].max() + 1e-5, B1_VALUES)
    layers = slice_layers(protocol, conditions.time_bandwidth, bool(np.any(phantom.b0_across)), b1)
    rf = kernel.Excitation(
        flips=(layers.flips / (2 * np.pi)).astype(np.float32),
        b1_first=float(b1[0]),
        b1_step=float(b1[1] - b1[0]),
        layer_twists=(layers.twists / (2 * np.pi)).astype(np.float32),
        layer_positions=layers.positions.astype(np.float32),
        layer_weights=layers.weights.astype(np.float32),
        gaps=gaps.astype(np.float32),
        steady=conditions.repetition_time is not None,
    )
    encoding = Encoding(protocol, conditions.motion)
    signals = []
    for number, train in enumerate(protocol.trains):
        pathways, within = expand(protocol, train, encoding), encoding.within(train)
        if conditions.shift_errors is not None:
            errors = conditions.shift_errors[number, : pathways.states.shape[1]]
            pathways = replace(pathways, k=pathways.k + pathways.states @ errors)
        if not exact:
            pathways = _significant_pathways(pathways, within, spins, layers.flips)
        signals.append(_read_train(train, pathways, within, spins, rf, exact))
    return signals


def _list_spins(phantom: Phantom, field_of_view: tuple[float, float]) -> _Spins:
    shape = phantom.m0.shape
    x, y = ((np.arange(size) - size // 2) * extent / size for size, extent in zip(shape, field_of_view, strict=True))
    present = phantom.m0 != 0
    counts = present.sum(1)
    maps = (y, phantom.m0, phantom.t1, phantom.t2, phantom.t2_prime, phantom.b0, phantom.b1)
    table = np.empty((9, counts.sum()), np.float32)
    for row, values in zip(table, (*maps, phantom.receive_phase, phantom.b0_across), strict=True):
        row[:] = np.broadcast_to(values, shape)[present] if np.ndim(values) else values
    np.reciprocal(table[kernel.R1 : kernel.B0], out=table[kernel.R1 : kernel.B0])
    table[kernel.RECEIVE_TURNS] /= 2 * np.pi
    bounds = np.concatenate([[0], counts[counts > 0].cumsum()])
    return _Spins(table, bounds, x[counts > 0], np.array(shape) / 2 / field_of_view)


def _significant_pathways(pathways: Pathways, within: np.ndarray, spins: _Spins, flips: np.ndarray) -> Pathways:
    """Keep the pathways that are strong enough to matter, and that come within the k-space of the phantom's grid."""
    low, high = (pathways.k + extreme(within[..., :2], axis=(0, 1)) for extreme in (np.min, np.max))
    resolved = ((low < spins.nyquist) & (high > -spins.nyquist)).all(1)
    peaks = pathways.peak_amplitude(flips[:, ::4].reshape(-1, flips.shape[-1]))
    return pathways.where(resolved & (peaks > NEGLIGIBLE * peaks.max(initial=0)))


def _schedule_sweeps(
    train: Train, pathways: Pathways, has_t2_prime: bool
) -> tuple[kernel.Entries, kernel.Sweeps, np.ndarray]:
    """Work out where each pathway joins the kernel's forward and backward sweep.

    Pathways that join at the same sample form a group. The third result, of shape (groups, samples), marks the samples
    of a group's first line that lie on its side of the spin echo.
    """
    elapsed = train.times().ravel() - train.start
    before_echo = np.searchsorted(elapsed, -pathways.dephasing_time) * has_t2_prime
    forward, backward = np.flatnonzero(before_echo < len(elapsed)), np.flatnonzero(before_echo > 0)
    # Numbering backward starts from -1 downwards sorts the groups of both sweeps into their order.
    starts, group = np.unique(np.concatenate([before_echo[forward], -before_echo[backward]]), return_inverse=True)
    direction = np.where(starts >= 0, 1, -1)
    line, sample = np.divmod(np.where(starts >= 0, starts, -starts - 1), train.samples)
    continues = np.append(direction[1:] == direction[:-1], False)
    until = np.where(continues, np.roll(line, -1), np.where(direction > 0, train.lines - 1, 0))
    own_samples = direction[:, None] * (np.arange(train.samples) - sample[:, None]) >= 0

    half_readout = (train.samples - 1) / 2 * train.dwell
    joining = pathways.where(np.concatenate([forward, backward]))
    since = line[group] * train.line_time + half_readout
    values = np.column_stack([
        np.abs(joining.constant),
        np.angle(joining.constant) / (2 * np.pi),
        joining.stored_time,
        joining.transverse_time + since,
        joining.dephasing_time + since,
        joining.k[:, 0],
        joining.k[:, 1] + line[group] * train.blip,
        joining.twist,
    ])  # fmt: skip
    entries = kernel.Entries(group, joining.origin, np.ascontiguousarray(joining.factors), values.astype(np.float32))
    spacing = float(train.line_time), float(half_readout), float(train.blip)
    return entries, kernel.Sweeps(direction, line, until, train.lines, *spacing), own_samples


def _taylor_terms(spins: _Spins, half_readout: float, exact: bool) -> int:
    """Return how many terms are needed for the first omitted one to be small at the ends of a line."""
    table = spins.table[:, :: 1 if exact else 7]
    off_resonance = 2 * np.pi * (np.abs(table[kernel.B0]) + np.abs(table[kernel.B0_ACROSS]))
    size = np.hypot(table[kernel.R2] + table[kernel.R2_PRIME], off_resonance).astype(float) * half_readout
    weight = np.square(table[kernel.M0], dtype=float)
    for terms in range(kernel.TERMS, MAX_TERMS + 1, kernel.TERMS):
        error = math.sqrt(np.average(size ** (2 * terms), weights=weight)) / math.factorial(terms)
        if error < (1e-6 if exact else 5e-3):
            return terms
    raise UnsupportedSequenceError("B0 or a relaxation rate is too large for the length of a line; check units")


def _tilt_nodes(tilt: np.ndarray, largest_y: float, exact: bool) -> tuple[np.ndarray, np.ndarray]:
    """Rotation tilts the lines off their k_phase. Each sample is interpolated between straight lines.

    The results are those lines' offsets, at Chebyshev nodes, and their weights, with shape (nodes, lines, samples).
    """
    centre, half = (tilt.max() + tilt.min()) / 2, np.ptp(tilt) / 2
    phase, count = 2 * np.pi * half * largest_y, 1
    while 2 * (phase / 2) ** count / math.factorial(count) > (1e-5 if exact else 0.05):
        count += 1
    if count == 1:
        return np.array([centre]), np.ones((1, *tilt.shape), np.float32)
    nodes = centre + half * np.cos(np.pi * (np.arange(count) + 0.5) / count)
    return nodes, np.moveaxis(BarycentricInterpolator(nodes, np.eye(count), rng=0)(tilt), -1, 0).astype(np.float32)


def phasors(turns: np.ndarray) -> np.ndarray:
    """Return exp(-2 pi i turns) in single precision. Whole turns are taken off first, to keep that accurate."""
    angle = (-2 * np.pi * (turns - np.rint(turns))).astype(np.float32)
    return np.cos(angle) + 1j * np.sin(angle)


@lru_cache(4)
def _series(samples: int, terms: int) -> np.ndarray:
    """Return u^n / n! with shape (terms, samples), where u runs from -1 to 1 along a line."""
    along = np.linspace(-1, 1, samples)
    return np.array([along**n / math.factorial(n) for n in range(terms)], np.float32)


def _read_train(
    train: Train, pathways: Pathways, within: np.ndarray, spins: _Spins, rf: kernel.Excitation, exact: bool
) -> np.ndarray:
    """Return one train's signal, with shape (lines, samples).

    The kernel sums each column of spins at the centre of each line. A Fourier sum over the columns then encodes the
    readout, and a Taylor series adds the decay and the precession within the line.
    """
    signal = np.zeros((train.lines, train.samples), np.complex64)
    if not len(pathways.origin):
        return signal
    entries, sweeps, own_samples = _schedule_sweeps(
        train, pathways, has_t2_prime=bool(spins.table[kernel.R2_PRIME].any())
    )
    terms = _taylor_terms(spins, sweeps.half_readout, exact)
    tilt = within[..., 1] - np.arange(train.lines)[:, None] * train.blip
    offsets, weights = _tilt_nodes(tilt, float(np.abs(spins.table[kernel.Y]).max()), exact)
    sums = kernel.column_sums(
        spins.table, spins.bounds, spins.x, rf, entries, sweeps, offsets.astype(np.float32), terms
    )

    line = np.concatenate([np.arange(train.lines), sweeps.line])
    sums *= phasors(np.outer(spins.x, within[line, :, 0].mean(1)))[:, None, None]
    along = (np.arange(train.samples) - (train.samples - 1) / 2) * train.read_step
    rising = sums.reshape(len(spins.x), -1).T @ phasors(np.outer(spins.x, along))
    rising = rising.reshape(*sums.shape[1:], train.samples)
    acquired = np.where(np.array(train.directions)[line, None] > 0, rising, rising[..., ::-1])
    rows = ((acquired * _series(train.samples, terms)[:, None]).sum(1) * weights[:, line]).sum(0)
    signal += rows[: train.lines]
    np.add.at(signal, sweeps.line, rows[train.lines :] * own_samples)
    return signal * phasors(within[..., 3] + np.array(train.receiver_phases)[:, None] / (2 * np.pi))
