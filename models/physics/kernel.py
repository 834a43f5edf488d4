"""The compiled inner loops of the simulator.

Pathways add into one magnetisation per spin, which one complex multiply takes from line to line. T2' decay
has a kink at each pathway's spin echo, so there are two sweeps: forwards in time for pathways past their echo,
and backwards for those before it. Each pathway joins its sweeps at its echo and only ever decays in T2'.

All loops run over flat float32 rows, and use polynomials in place of libm, so that they vectorise.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from models.compiled import compiled
from models.physics.pathways import KEEP, NOT_YET, STORE, SWAP, TIP

TERMS = 3
"""One pass over the spins gives this many terms of the Taylor series for the time within a line."""
BLOCK = 768
"""Spins are processed this many at a time, so that the six rows of the line loop fit the first-level cache."""
Y, M0, R1, R2, R2_PRIME, B0, B1, RECEIVE_TURNS, B0_ACROSS = range(9)
"""These name the rows of a table of spins. Y is in metres, rates are in 1/s, B0 is in Hz, and phases are in turns."""

f32 = np.float32
_compiled = compiled(fastmath={"contract", "reassoc", "nsz", "nnan"}, error_model="numpy")
_inlined = njit(inline="always", error_model="numpy")
_SINE = tuple(f32((-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1)) for n in range(7))
_COSINE = tuple(f32((-1) ** n * math.pi ** (2 * n) / math.factorial(2 * n)) for n in range(7))
_POWER = tuple(f32(math.log(2) ** n / math.factorial(n)) for n in range(7))


class Excitation(NamedTuple):
    """What the pulses do to each layer of the slice, as `slice_profile.Layers` gives it."""

    flips: np.ndarray
    """The flip angles in turns, with shape (layers, B1 values, pulses)."""
    b1_first: float
    """The table's B1 values start here, and rise by `b1_step`."""
    b1_step: float
    layer_twists: np.ndarray
    layer_positions: np.ndarray
    layer_weights: np.ndarray
    gaps: np.ndarray
    """The seconds from each pulse to the next. The last gap runs to the next repetition."""
    steady: bool
    """Whether the shot is repeated, or starts from relaxed spins."""


class Entries(NamedTuple):
    """Pathways as they stand at the centre of the line where they join a sweep."""

    group: np.ndarray
    origin: np.ndarray
    factors: np.ndarray
    values: np.ndarray
    """The columns are amplitude, phase in turns, stored, transverse and dephasing time, k_read, k_phase and twist."""


class Sweeps(NamedTuple):
    """Groups of entries that join together, in the order in which the sweeps meet them."""

    direction: np.ndarray
    """1 for a group of the forward sweep, and -1 for one of the backward sweep."""
    line: np.ndarray
    """The line at which each group joins."""
    until: np.ndarray
    """The last line reached before the next group joins."""
    lines: int
    line_time: float
    half_readout: float
    blip: float


@_inlined
def _polynomial(c: tuple[f32, ...], x: f32) -> f32:
    return c[0] + x * (c[1] + x * (c[2] + x * (c[3] + x * (c[4] + x * (c[5] + x * c[6])))))


@_inlined
def cos_sin(turns: f32) -> tuple[f32, f32]:
    """Return the cosine and the sine of 2 pi turns, from those of half the angle."""
    fraction = turns - np.rint(turns)
    square = fraction * fraction
    half_sine, half_cosine = fraction * _polynomial(_SINE, square), _polynomial(_COSINE, square)
    return f32(1) - f32(2) * half_sine * half_sine, f32(2) * half_sine * half_cosine


@_inlined
def fast_exp(x: f32) -> f32:
    """Return exp(x). An underflow gives exactly zero, because a backward sweep would magnify anything else."""
    power = min(max(x * f32(1 / math.log(2)), f32(-127)), f32(126))
    whole = np.rint(power)
    scale = np.int32((np.int32(whole) + np.int32(127)) << np.int32(23)).view(f32)
    return scale * _polynomial(_POWER, power - whole)


@_compiled
def _gather(spins: np.ndarray, first: int, count: int, rf: Excitation, block: np.ndarray, flips: np.ndarray) -> int:
    """Copy `count` (spin, layer) pairs into `block` and `flips`. Return their number after padding with empty spins."""
    layers = len(rf.layer_weights)
    spin, layer = divmod(first, layers)
    for i in range(count):
        for row in range(B0_ACROSS):
            block[row, i] = spins[row, spin]
        block[M0, i] *= rf.layer_weights[layer]
        block[B0, i] += spins[B0_ACROSS, spin] * rf.layer_positions[layer]
        block[B1, i] *= spins[B1, spin] * rf.layer_twists[layer]  # From here on, this row is the twist.
        position = (spins[B1, spin] - rf.b1_first) / rf.b1_step
        below = min(int(position), rf.flips.shape[1] - 2)
        for pulse in range(len(flips)):
            low = rf.flips[layer, below, pulse]
            flips[pulse, i] = low + (rf.flips[layer, below + 1, pulse] - low) * (position - below)
        spin, layer = (spin + 1, 0) if layer == layers - 1 else (spin, layer + 1)
    size = -(-count // 32) * 32
    block[:, count:size] = 0
    flips[:, count:size] = 0
    return size


@_compiled
def _excite(
    block: np.ndarray, size: int, flips: np.ndarray, rf: Excitation, factors: np.ndarray, available: np.ndarray
) -> None:
    """Fill in each pulse's real `factors`, and the unmodulated longitudinal magnetisation `available` to it."""
    pulses = len(flips)
    slope, offset = np.ones(size, f32), np.zeros(size, f32)
    r1 = block[R1]
    for pulse in range(pulses):
        gap, turns, recovery = rf.gaps[pulse], flips[pulse], available[pulse + 1]
        keep, swap, tip, store = factors[pulse, KEEP], factors[pulse, SWAP], factors[pulse, TIP], factors[pulse, STORE]
        for i in range(size):
            store[i], tip[i] = cos_sin(turns[i])
        for i in range(size):
            keep[i], swap[i] = f32(0.5) + f32(0.5) * store[i], f32(0.5) - f32(0.5) * store[i]
        for i in range(size):
            recovery[i] = fast_exp(-gap * r1[i])
        for i in range(size):
            slope[i] *= store[i] * recovery[i]
            offset[i] = f32(1) + (offset[i] * store[i] - f32(1)) * recovery[i]
    # One repetition takes z to slope z + offset, and the steady state is that map's fixed point.
    for i in range(size):
        available[0, i] = offset[i] / max(f32(1) - slope[i], f32(1e-6)) if rf.steady else f32(1)
    for pulse in range(pulses):
        before, after, store = available[pulse], available[pulse + 1], factors[pulse, STORE]
        for i in range(size):
            after[i] = f32(1) + (before[i] * store[i] - f32(1)) * after[i]


@_compiled
def _sum_pathways(
    block: np.ndarray,
    size: int,
    x: float,
    factors: np.ndarray,
    available: np.ndarray,
    entries: Entries,
    sweeps: Sweeps,
    groups: np.ndarray,
) -> None:
    """Add up each group's pathways into one transverse magnetisation per spin, in `groups`."""
    y, m0, r1, r2, r2_prime = block[Y], block[M0], block[R1], block[R2], block[R2_PRIME]
    b0, receive, twists = block[B0], block[RECEIVE_TURNS], block[B1]
    amplitude, turns = np.empty(size, f32), np.empty(size, f32)
    groups.fill(0)
    for entry in range(len(entries.group)):
        scale, phase, stored, transverse, dephasing, k_read, k_phase, twist = entries.values[entry]
        group, start = entries.group[entry], available[entries.origin[entry]]
        lasting = f32(sweeps.direction[group] * dephasing)
        common = phase - k_read * np.float64(x)
        offset = f32(common - np.rint(common))
        for i in range(size):
            amplitude[i] = (
                scale * m0[i] * start[i] * fast_exp(-stored * r1[i] - transverse * r2[i] - lasting * r2_prime[i])
            )
        for i in range(size):
            turns[i] = offset + receive[i] - dephasing * b0[i] - k_phase * y[i] + twist * twists[i]
        for pulse in range(entries.factors.shape[1]):
            if entries.factors[entry, pulse] != NOT_YET:
                factor = factors[pulse, entries.factors[entry, pulse]]
                for i in range(size):
                    amplitude[i] *= factor[i]
        real, imaginary = groups[group, 0], groups[group, 1]
        for i in range(size):
            cosine, sine = cos_sin(turns[i])
            real[i] += amplitude[i] * cosine
            imaginary[i] += amplitude[i] * sine


@_compiled
def _advance(m: np.ndarray, step: np.ndarray, z: np.ndarray, size: int, rows: range, sums: np.ndarray) -> None:
    """For each row, multiply m by the step and add the sums of m, m z and m z^2."""
    real, imaginary, step_real, step_imaginary, z_real, z_imaginary = m[0], m[1], step[0], step[1], z[0], z[1]
    for row in rows:
        a0 = b0 = a1 = b1 = a2 = b2 = f32(0)
        for i in range(size):
            a = real[i] * step_real[i] - imaginary[i] * step_imaginary[i]
            b = real[i] * step_imaginary[i] + imaginary[i] * step_real[i]
            real[i], imaginary[i] = a, b
            c, d = a * z_real[i] - b * z_imaginary[i], a * z_imaginary[i] + b * z_real[i]
            a0 += a
            b0 += b
            a1 += c
            b1 += d
            a2 += c * z_real[i] - d * z_imaginary[i]
            b2 += c * z_imaginary[i] + d * z_real[i]
        sums[0, row] += complex(a0, b0)
        sums[1, row] += complex(a1, b1)
        sums[2, row] += complex(a2, b2)


@_compiled
def _multiply(values: np.ndarray, by: np.ndarray, size: int) -> None:
    """Multiply complex numbers in place. Both arrays hold a real and an imaginary row."""
    real, imaginary, by_real, by_imaginary = values[0], values[1], by[0], by[1]
    for i in range(size):
        a, b = real[i], imaginary[i]
        real[i], imaginary[i] = a * by_real[i] - b * by_imaginary[i], a * by_imaginary[i] + b * by_real[i]


@_compiled
def _sweep(
    block: np.ndarray, size: int, groups: np.ndarray, sweeps: Sweeps, offsets: np.ndarray, sums: np.ndarray
) -> None:
    """Carry the magnetisation from line to line, forwards and then backwards, and add its sums to `sums`."""
    y, r2, r2_prime, b0 = block[Y], block[R2], block[R2_PRIME], block[B0]
    scratch = np.empty((5, 2, size), f32)
    m, step, z, weight, joining = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    for direction in (1, -1):
        members = np.flatnonzero(sweeps.direction == direction)
        if not len(members):
            continue
        sign, half = f32(direction), f32(sweeps.half_readout)
        line_time, blip = sign * f32(sweeps.line_time), sign * f32(sweeps.blip)
        for i in range(size):
            rate = r2[i] + sign * r2_prime[i]
            decay = fast_exp(-rate * line_time)
            cosine, sine = cos_sin(-b0[i] * line_time - blip * y[i])
            step[0, i], step[1, i] = decay * cosine, decay * sine
        for i in range(size):
            z[0, i], z[1, i] = -(r2[i] + sign * r2_prime[i]) * half, f32(-2 * math.pi) * b0[i] * half
        for node in range(len(offsets)):
            offset = offsets[node]
            for i in range(size):
                weight[0, i], weight[1, i] = cos_sin(-offset * y[i])
            for term in range(0, sums.shape[1], TERMS):
                into = sums[node, term : term + TERMS]
                m.fill(0)
                for group in members:
                    for part in range(2):
                        for i in range(size):
                            joining[part, i] = groups[group, part, i]
                    # The line where a group joins is only partly its own, so it gets a row to itself.
                    own = sweeps.lines + group
                    _advance(joining, weight, z, size, range(own, own + 1, 1), into)
                    for part in range(2):
                        for i in range(size):
                            m[part, i] += joining[part, i]
                    lines = range(sweeps.line[group] + direction, sweeps.until[group] + direction, direction)
                    _advance(m, step, z, size, lines, into)
                if term + TERMS < sums.shape[1]:
                    for _ in range(TERMS):
                        _multiply(weight, z, size)


@_compiled
def column_sums(
    spins: np.ndarray,
    bounds: np.ndarray,
    x: np.ndarray,
    rf: Excitation,
    entries: Entries,
    sweeps: Sweeps,
    offsets: np.ndarray,
    terms: int,
) -> np.ndarray:
    """Return the sums of m z^n exp(-2 pi i offset y) over each column of spins, at the centre of each line.

    z is the complex rate of change times half the readout's duration. Column c holds the spins from
    bounds[c] to bounds[c + 1]. The shape is (columns, offsets, terms, lines + groups).
    """
    layers, _, pulses = rf.flips.shape
    sums = np.zeros((len(x), len(offsets), terms, sweeps.lines + len(sweeps.line)), np.complex64)
    block, flips = np.empty((B0_ACROSS, BLOCK), f32), np.empty((pulses, BLOCK), f32)
    factors, available = np.empty((pulses, NOT_YET, BLOCK), f32), np.empty((pulses + 1, BLOCK), f32)
    groups = np.empty((len(sweeps.line), 2, BLOCK), f32)
    for column in range(len(x)):
        end = bounds[column + 1] * layers
        for first in range(bounds[column] * layers, end, BLOCK):
            size = _gather(spins, first, min(BLOCK, end - first), rf, block, flips)
            _excite(block, size, flips, rf, factors, available)
            _sum_pathways(block, size, x[column], factors, available, entries, sweeps, groups)
            _sweep(block, size, groups, sweeps, offsets, sums[column])
    return sums
