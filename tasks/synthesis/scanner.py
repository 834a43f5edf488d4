"""One scan of a tissue slice by an imperfect scanner, and the labels that go with it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from models.fields import random_field
from models.kspace import fit_matrix, to_image, to_kspace
from models.physics.echoes import main_echoes, stays_distorted
from models.physics.encoding import Motion
from models.physics.noise import sample_noise
from models.physics.protocol import Gradient, Protocol, Train
from models.physics.signal import Conditions, Phantom, simulate
from models.physics.slice_profile import slice_layers
from tasks.synthesis.settings import SHORT_REPETITION_S, Nonidealities
from tasks.synthesis.tissue import Tissue

LABELS = ("t2", "t2star", "m0", "b0", "b1", "brain")
"""The true maps of a sample: T2 and T2* in seconds, density, B0 in Hz, the factor on flip angles, and a brain mask."""


@dataclass(frozen=True)
class Sample:
    """A simulated scan of one slice, with the truth that it was made from."""

    kspace: np.ndarray
    """The noisy complex k-space, with shape (trains, readout, phase)."""
    labels: dict[str, np.ndarray]
    """Each of `LABELS`, with shape (readout, phase)."""
    parameters: dict[str, float]
    """The values that were drawn for this scan, under the names that `parameter_names` lists."""


class _Draws:
    """Draws random values from the settings' ranges, and records each under a name.

    The names are the columns of a stored set, which can grow, so they must never change.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.values: dict[str, float] = {}

    def record(self, name: str, value: float) -> float:
        self.values[name] = float(value)
        return float(value)

    def uniform(self, name: str, bounds: tuple[float, float], share: float = 1.0) -> float:
        """Draw a value between the bounds with probability `share`, and zero otherwise."""
        return self.record(name, self.rng.uniform(*bounds) * (self.rng.random() < share))

    def field_within(
        self, name: str, bounds: tuple[float, float], pattern: np.ndarray, inside: np.ndarray, drift: float = 1.0
    ) -> np.ndarray:
        """Scale a pattern to span a random part of the bounds. `drift` limits how far off centre that part lies."""
        centre, half = (bounds[0] + bounds[1]) / 2, (bounds[1] - bounds[0]) / 2
        spread = self.rng.uniform(0, 1)
        level = drift * (1 - spread) * self.rng.triangular(-1, 0, 1)
        field = centre + half * np.clip(level + spread * pattern / np.abs(pattern[inside]).max(), -1, 1)
        self.record(f"{name}_min", field[inside].min())
        self.record(f"{name}_max", field[inside].max())
        return field


def _with_gradient_and_phase_errors(protocol: Protocol, ranges: Nonidealities, draws: _Draws) -> Protocol:
    """Return the protocol as a scanner really plays it, with errors in its echo shifts and its pulses' phases."""
    step = 1 / np.array(protocol.field_of_view)
    first = protocol.trains[0]
    gradients, count = [], 0
    for gradient in protocol.gradients:
        earlier = [pulse for pulse in protocol.pulses if pulse.time < gradient.time]
        size = np.abs([gradient.read, gradient.phase]) / step / protocol.matrix
        # A shift follows an excitation and stays within the matrix; crushers go beyond it.
        if earlier and not earlier[-1].refocusing and gradient.time < first.start and 0.005 < size.max() < 1:
            count += 1
            read, phase = (1 + draws.uniform(f"shift{count}_{axis}", ranges.shift_error) for axis in ("read", "phase"))
            gradient = replace(gradient, read=gradient.read * read, phase=gradient.phase * phase)
        gradients.append(gradient)
    offset = -step * [draws.uniform(f"echo_offset_{axis}", ranges.echo_offset) for axis in ("read", "phase")]
    errors = np.radians([draws.uniform(f"pulse{n}_deg", ranges.pulse_phase_deg) for n in range(len(protocol.pulses))])
    pulses = (replace(p, phase=p.phase + e * (not p.refocusing)) for p, e in zip(protocol.pulses, errors, strict=True))
    return replace(protocol, pulses=tuple(pulses), gradients=(*gradients, Gradient(first.start - 1e-9, *offset)))


def _draw_conditions(ranges: Nonidealities, draws: _Draws) -> Conditions:
    """Draw the motion, the slice profile and the repetition time."""
    translating = float(draws.rng.random() < ranges.translating_share)
    read, phase = (draws.uniform(f"velocity_{a}_cm_s", ranges.velocity_cm_s, translating) for a in ("read", "phase"))
    rotation = draws.uniform("rotation_deg_s", ranges.rotation_deg_s, ranges.rotating_share)
    profile = draws.uniform("time_bandwidth", (0, 0) if ranges.time_bandwidth == "ideal" else ranges.time_bandwidth)
    motion = Motion((read / 100, phase / 100), np.radians(rotation))
    is_short = draws.rng.random() < ranges.short_repetition_share
    repetition = draws.uniform("repetition_s", SHORT_REPETITION_S if is_short else ranges.repetition_s)
    return Conditions(motion, profile or None, repetition)


def _blobs(
    rng: np.random.Generator, inside: np.ndarray, heights: np.ndarray, widths: tuple[float, float]
) -> np.ndarray:
    """Return a sum of Gaussian blobs at random places of a mask. Their widths are shares of the field of view."""
    blobs = np.zeros(inside.shape, np.float32)
    for spot, height in zip(rng.choice(np.flatnonzero(inside), len(heights)), heights, strict=True):
        places = zip(np.unravel_index(spot, inside.shape), inside.shape, rng.uniform(*widths, 2), strict=True)
        x, y = (np.exp(-(((np.arange(size) - at) / size / width) ** 2).clip(max=50)) for at, size, width in places)
        blobs += np.outer(x * height, y)
    return blobs


def _draw_phantom(tissue: Tissue, ranges: Nonidealities, draws: _Draws) -> tuple[Phantom, np.ndarray]:
    """Put the tissue into random B0, B1 and receive fields. Also return the B0 without the chemical shift of fat."""
    rng, shape, inside = draws.rng, tissue.m0.shape, tissue.m0 > 0

    def smooth(cells: float) -> np.ndarray:
        field = random_field(rng, shape, cells)
        return field / np.abs(field[inside]).max()

    # Air in the sinuses and ear canals leaves blobs, and B0 changes across the slice most where they are.
    blobs = _blobs(rng, inside, rng.uniform(-1, 1, rng.integers(0, 4)), (0.04, 0.14))
    unshimmed = rng.uniform(0.1, 0.7) * smooth(rng.uniform(1, 3))
    # The scanner tunes to the head's water line, which leaves little of a uniform offset.
    b0 = draws.field_within("b0_hz", ranges.b0_hz, unshimmed - unshimmed[inside].mean() + blobs, inside, drift=0.25)
    b0 += draws.uniform("b0_texture_hz", ranges.b0_texture_hz) * random_field(rng, shape, rng.uniform(8, 30))
    if rng.random() < ranges.steep_b0_share:
        b0 += _blobs(rng, inside, rng.uniform(*ranges.steep_b0_hz, rng.integers(1, 5)), (0.04, 0.1))
    b0_across = draws.field_within("through_slice_hz", ranges.through_slice_hz, 0.2 * smooth(2) + blobs, inside)
    shading = np.exp(draws.uniform("shading", ranges.shading) * smooth(2))
    phase = draws.uniform("receive_phase_rad", ranges.receive_phase_rad) * smooth(2)
    shading *= np.where(tissue.brain, 1, np.float32(rng.uniform(*ranges.scalp)))
    phantom = Phantom(
        m0=tissue.m0 * shading * np.where(tissue.fat, np.float32(draws.uniform("fat", ranges.fat)), 1),
        t1=tissue.t1 * draws.uniform("t1_factor", (0.7, 1.4)),
        t2=tissue.t2,
        t2_prime=1 / np.maximum(tissue.r2_prime, 1e-6),
        b0=b0 + np.float32(ranges.fat_hz) * tissue.fat,
        b1=draws.field_within("b1", ranges.b1, smooth(2), inside),
        receive_phase=phase + draws.uniform("global_phase_rad", (-np.pi, np.pi)),
        b0_across=b0_across,
    )
    return phantom, b0


def _with_train_errors(protocol: Protocol, ranges: Nonidealities, rng: np.random.Generator) -> Protocol:
    """Return the protocol with each later train offset in k-space by gradients just before and after it."""
    gradients = list(protocol.gradients)
    for train in protocol.trains[1:]:
        offset = rng.uniform(*ranges.train_offset, 2) / protocol.field_of_view
        gradients += [Gradient(train.start - 1e-9, *-offset), Gradient(train.end + 1e-9, *offset)]
    return replace(protocol, gradients=tuple(gradients))


def _draw_shift_errors(protocol: Protocol, ranges: Nonidealities, rng: np.random.Generator) -> np.ndarray:
    """Draw `Conditions.shift_errors`. The first train has none, and neither has the time after a refocusing pulse."""
    errors = rng.uniform(*ranges.train_shift_error, (len(protocol.trains), len(protocol.pulses), 2))
    errors[0] = errors[:, [pulse.refocusing for pulse in protocol.pulses]] = 0
    return errors / protocol.field_of_view


def _with_train_fields(
    kspace: np.ndarray, protocol: Protocol, ranges: Nonidealities, rng: np.random.Generator
) -> np.ndarray:
    """Give each later train a smooth phase of its own, and a smooth loss if it follows a further refocusing pulse."""

    def smooth() -> np.ndarray:
        field = random_field(rng, protocol.matrix, 2)
        return field / np.abs(field).max()

    low, high = ranges.refocusing
    efficiency = (rng.uniform(low, high) + 0.15 * (high - low) * smooth()).clip(low, high)
    first, trains = protocol.trains[0], [kspace[0]]
    for train, values in zip(protocol.trains[1:], kspace[1:], strict=True):
        peak = rng.uniform(*ranges.train_phase_rad)
        phase = peak * smooth() + rng.uniform(-np.pi, np.pi) * (peak > 0)
        refocusings = sum(pulse.refocusing and first.start < pulse.time < train.start for pulse in protocol.pulses)
        trains.append(to_kspace(to_image(values) * efficiency**refocusings * np.exp(1j * phase)))
    return np.stack(trains)


def add_ghost(kspace: np.ndarray, train: Train, shift: float, acceleration: int) -> np.ndarray:
    """Add a Nyquist ghost to [readout, phase] k-space, by moving lines of opposite polarity `shift` samples apart.

    In a scan that was accelerated R-fold and then filled, the polarity changes every R lines.
    """
    polarity = np.array(train.directions)[np.arange(train.lines) // acceleration][:: 1 if train.blip >= 0 else -1]
    position = (np.arange(train.samples) - train.samples // 2) / train.samples
    return to_kspace(to_image(kspace, (0,)) * np.exp(1j * np.pi * shift * np.outer(position, polarity)), (0,))


def _through_slice_rate(protocol: Protocol, conditions: Conditions, b0_across: np.ndarray | float) -> np.ndarray:
    """Return the rate in 1/s that dephasing across the slice adds between the first and the last main echo.

    A profile of variance v attenuates by about exp(-2 pi^2 v (b0_across t)^2), whose mean rate from t1 to t2 is
    2 pi^2 v b0_across^2 (t1 + t2).
    """
    times = [abs(echo.dephasing_time) for echo in main_echoes(protocol)]
    layers = slice_layers(protocol, conditions.time_bandwidth, dephased=True, b1=np.ones(1))
    variance = np.average(layers.positions**2, weights=np.abs(np.sin(layers.flips[:, 0, 0])))
    return float(2 * np.pi**2 * variance * (min(times) + max(times))) * np.square(b0_across)


def _distorted(maps: np.ndarray, b0: np.ndarray, protocol: Protocol) -> np.ndarray:
    """Move each voxel of (maps, readout, phase) along the phase axis as EPI does, by B0 line_time / blip metres."""
    train, size = protocol.trains[0], b0.shape[1]
    moved = np.arange(size) + b0 * train.line_time / train.blip * size / protocol.field_of_view[1]
    lower = np.floor(moved).astype(int)
    rows = np.arange(len(b0))[:, None] * size
    neighbours = [((rows + (lower + n) % size).ravel(), 1 - np.abs(moved - lower - n)) for n in (0, 1)]
    spread = [sum(np.bincount(to, (each * share).ravel(), b0.size) for to, share in neighbours) for each in maps]
    return np.array(spread).reshape(maps.shape)


def _labels(
    protocol: Protocol, conditions: Conditions, tissue: Tissue, phantom: Phantom, b0: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the true maps on the protocol's matrix, as means weighted by signal. Times are averaged as rates."""
    r2 = 1 / tissue.t2
    r2star = r2 + tissue.r2_prime + _through_slice_rate(protocol, conditions, phantom.b0_across)
    weight = phantom.m0 * ~tissue.fat
    sums = np.stack([weight, *(weight * values for values in (r2, r2star, b0, phantom.b1, tissue.brain))])
    if stays_distorted(protocol):
        sums = _distorted(sums, b0, protocol)
    for axis, size in enumerate(protocol.matrix, 1):
        factor = sums.shape[axis] // size
        window = np.convolve(np.ones(factor), [0.5, 0.5]) / factor  # Centred on a voxel, for an even factor.
        sums = ndimage.convolve1d(sums, window, axis).take(range(0, sums.shape[axis], factor), axis)
    m0, present = sums[0], sums[0] > 0.02
    r2, r2star, b0, b1, brain = sums[1:] / np.maximum(m0, 1e-9)
    maps = 1 / np.maximum(r2, 1e-3), 1 / np.maximum(r2star, 1e-3), m0, b0, b1, brain > 0.5
    return {name: values * present for name, values in zip(LABELS, maps, strict=True)}


def grid_for(protocol: Protocol) -> tuple[int, int]:
    """Return the grid of spins: an even multiple of the matrix, and at least 256, or the echoes would alias."""
    read, phase = (size * 2 * -(-128 // size) for size in protocol.matrix)
    return read, phase


def scan(rng: np.random.Generator, protocol: Protocol, tissue: Tissue, ranges: Nonidealities) -> Sample:
    """Simulate one scan of a tissue slice on `grid_for(protocol)`, with imperfections drawn from `ranges`."""
    draws = _Draws(rng)
    conditions = _draw_conditions(ranges, draws)
    phantom, b0 = _draw_phantom(tissue, ranges, draws)
    played = _with_train_errors(_with_gradient_and_phase_errors(protocol, ranges, draws), ranges, rng)
    signals = simulate(played, phantom, replace(conditions, shift_errors=_draw_shift_errors(protocol, ranges, rng)))

    ghost = draws.uniform("ghost_samples", ranges.ghost_samples, ranges.ghost_share)
    acceleration = int(draws.record("ghost_acceleration", int(rng.integers(1, 3))))
    trains = []
    for train, signal in zip(protocol.trains, signals, strict=True):
        kspace = train.in_k_order(signal)
        trains.append(fit_matrix(add_ghost(kspace, train, ghost, acceleration) if ghost else kspace, protocol.matrix))
    kspace = _with_train_fields(np.stack(trains), protocol, ranges, rng) * (np.prod(protocol.matrix) / tissue.m0.size)

    low, high = ranges.noise  # It is drawn log-uniformly, over at most two decades.
    noise = draws.record("noise", high * (max(low, high / 100) / high) ** rng.random() if high else 0)
    sigma = sample_noise(protocol, noise)[:, None, None]
    kspace = kspace + sigma * rng.standard_normal((*kspace.shape, 2), np.float32).view(np.complex64)[..., 0]
    return Sample(kspace.astype(np.complex64), _labels(protocol, conditions, tissue, phantom, b0), draws.values)


def parameter_names(protocol: Protocol, ranges: Nonidealities) -> list[str]:
    """Return the names of the values that `scan` records, without simulating a scan."""
    draws, ones = _Draws(np.random.default_rng(0)), np.ones((4, 4), np.float32)
    _draw_conditions(ranges, draws)
    _draw_phantom(Tissue(ones, ones, ones, ones < 0, ones > 0), ranges, draws)
    _with_gradient_and_phase_errors(protocol, ranges, draws)
    return [*draws.values, "ghost_samples", "ghost_acceleration", "noise"]
