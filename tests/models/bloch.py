"""A plain Bloch solver: float64 magnetisation vectors, turned by rotation matrices from event to event."""

import numpy as np
from scipy.spatial.transform import Rotation


def _about_z(m, angle):
    cosine, sine = np.cos(angle), np.sin(angle)
    return np.stack([cosine * m[:, 0] - sine * m[:, 1], sine * m[:, 0] + cosine * m[:, 1], m[:, 2]], 1)


def _nutate(m, angles, phase):
    return Rotation.from_rotvec(np.outer(angles, [np.cos(phase), np.sin(phase), 0])).apply(m)


def _sinc_pulse(m, angles, phase, z, time_bandwidth, steps=100):
    """Under a slice gradient, between the two lobes that balance it."""
    time = (np.arange(steps) + 0.5) / steps - 0.5
    shape = np.sinc(time_bandwidth * time) * (0.54 + 0.46 * np.cos(2 * np.pi * time))
    turn = 2 * np.pi * time_bandwidth * z
    m = _about_z(m, turn / 2)
    for share in shape / shape.sum():
        m = _about_z(_nutate(_about_z(m, -turn / steps / 2), angles * share, phase), -turn / steps / 2)
    return _about_z(m, turn / 2)


def solve(protocol, phantom, conditions, layers=1, width=1.0, shots=1):
    """Each voxel is `layers` spins across `width` slice thicknesses. T2' is left out."""
    present, shape = phantom.m0 != 0, phantom.m0.shape

    def spins(values):
        return np.repeat(np.broadcast_to(values, shape)[present].astype(float), layers)

    x, y = (
        spins((index - n // 2) * fov / n)
        for index, n, fov in zip(np.indices(shape), shape, protocol.field_of_view, strict=True)
    )
    z = np.tile(width * ((np.arange(layers) + 0.5) / layers - 0.5), present.sum())
    t1, t2, b1 = spins(phantom.t1), spins(phantom.t2), spins(phantom.b1)
    b0 = spins(phantom.b0) + spins(phantom.b0_across) * z
    receiver = spins(phantom.m0) * np.exp(1j * spins(phantom.receive_phase)) * width / layers

    events = [(pulse.time, "pulse", pulse) for pulse in protocol.pulses]
    events += [(g.time, "gradient", (g.read, g.phase, g.slice)) for g in protocol.gradients]
    for train in protocol.trains:
        times, path = train.times().ravel(), train.trajectory().reshape(-1, 2)
        events += [(time, "sample", None) for time in times]
        events += [
            (t, "gradient", (*dk, 0)) for t, dk in zip((times[1:] + times[:-1]) / 2, np.diff(path, axis=0), strict=True)
        ]
    events.sort(key=lambda event: event[0])
    middle, motion = (protocol.trains[0].start + protocol.trains[-1].end) / 2, conditions.motion

    m, now = np.tile([0.0, 0.0, 1.0], (len(x), 1)), events[0][0]
    for _ in range(shots):
        signal = []
        for time, kind, event in events:
            m = _about_z(m, -2 * np.pi * b0 * (time - now))
            m[:, :2] *= np.exp(-(time - now) / t2)[:, None]
            m[:, 2] = 1 + (m[:, 2] - 1) * np.exp(-(time - now) / t1)
            now = time
            if kind == "sample":
                signal.append(receiver @ (m[:, 0] + 1j * m[:, 1]))
            elif kind == "gradient":
                moved = (x + 1j * y) * np.exp(1j * motion.rotation * (time - middle)) + complex(*motion.velocity) * (
                    time - middle
                )
                turns = event[0] * moved.real + event[1] * moved.imag + event[2] * z * protocol.slice_thickness
                m = _about_z(m, -2 * np.pi * turns)
            elif conditions.time_bandwidth:
                m = _sinc_pulse(m, event.flip * b1, event.phase, z, conditions.time_bandwidth)
            else:
                m = _nutate(m, event.flip * b1, event.phase)
        now -= conditions.repetition_time or 0
    return np.array(signal)
