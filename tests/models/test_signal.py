from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.physics.encoding import Motion
from models.physics.protocol import UnsupportedSequenceError
from models.physics.signal import IDEAL, Conditions, Phantom, simulate
from tasks.protocols.described import ProtocolFile, build_protocol
from tasks.protocols.loading import load_protocol
from tasks.protocols.names import BUILT_IN_PROTOCOLS
from tasks.synthesis.heads import make_head
from tests.models.bloch import solve

CRUSHING_LAYERS = 17


def error(got, expected):
    return np.linalg.norm(np.concatenate(got, axis=None) - np.ravel(expected)) / np.linalg.norm(expected)


def described(pulses, trains, refocusing=(), matrix=(16, 12)):
    fields = {"fov_mm": 220, "slice_mm": 4, "matrix": matrix, "pulses": pulses, "refocusing": list(refocusing)}
    return build_protocol(ProtocolFile(**fields, trains=trains), "test")


def scattered(rng, spins, shape=(256, 256), b1=0.3):
    m0 = np.zeros(shape)
    m0[*(rng.integers(size // 8, size - size // 8, spins) for size in shape)] = rng.uniform(0.3, 1, spins)
    ranges = ((0.3, 3), (0.03, 0.3), (-100, 100), (1 - b1, 1 + b1), (-3, 3))
    t1, t2, b0, flips, phase = (rng.uniform(*bounds, shape) for bounds in ranges)
    return Phantom(m0, t1, t2, b0=b0, b1=flips, receive_phase=phase)


def small(refocused):
    """Four echoes on a small matrix, with a train as long as a real one."""
    pulses = [{"time_ms": 12 * n, "flip_deg": 30, "echo": (3 * (-1) ** n, 6 - 4 * n)} for n in range(4)]
    return described(
        pulses, [{"centre_ms": 82, "line_ms": 3.5, "readout_ms": 0.4}], [{"time_ms": 47}] * refocused, (16, 16)
    )


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(0, 2), st.integers(1, 3))
def test_random_protocols_agree_with_the_bloch_solver(seed, excitations, inversions, trains):
    rng = np.random.default_rng(seed)
    times = rng.uniform(4, 9, excitations + inversions).cumsum()
    pulses = [
        {
            "time_ms": t,
            "flip_deg": rng.uniform(10, 100),
            "phase_deg": rng.uniform(0, 360),
            "echo": rng.uniform(-4, 4, 2),
        }
        for t in times[:excitations]
    ]
    refocusing = [{"time_ms": t, "phase_deg": rng.uniform(0, 360)} for t in times[excitations:]]
    readouts = [
        {"centre_ms": times[-1] + 10 + 13 * n, "line_ms": rng.uniform(0.3, 0.8), "reversed_blips": rng.random() < 0.5}
        for n in range(trains)
    ]
    protocol = described(pulses, readouts, refocusing, rng.integers(8, 14, 2).tolist())
    phantom = scattered(rng, 12, rng.integers(30, 50, 2))
    assert error(simulate(protocol, phantom, exact=True), solve(protocol, phantom, IDEAL, CRUSHING_LAYERS)) < 1e-4


def test_a_spin_echo_follows_its_closed_form_through_the_t2_prime_kink():
    protocol = described(
        [{"time_ms": 0, "flip_deg": 90, "echo": (0, 0)}], [{"centre_ms": 40.3, "line_ms": 2}], [{"time_ms": 20}]
    )
    m0 = np.zeros((8, 8))
    m0[4, 4] = 1
    t = protocol.trains[0].times()
    expected = np.exp(-t / 0.06 - np.abs(t - 0.04) / 0.01 - 2j * np.pi * 35 * (t - 0.04))
    assert error(simulate(protocol, Phantom(m0, 1.0, 0.06, 0.01, 35.0), exact=True), -1j * expected) < 1e-5


def test_a_repeated_shot_reaches_the_ernst_steady_state():
    protocol = described([{"time_ms": 0, "flip_deg": 50, "echo": (0, 0)}], [{"centre_ms": 10, "line_ms": 0.5}])
    phantom, recovery = replace(scattered(np.random.default_rng(0), 5), t1=1.2, b1=1.0), np.exp(-0.4 / 1.2)
    ernst = (1 - recovery) / (1 - recovery * np.cos(np.radians(50)))
    assert (
        error(simulate(protocol, phantom, Conditions(repetition_time=0.4)), ernst * simulate(protocol, phantom)[0])
        < 1e-5
    )


@pytest.mark.parametrize(("name", "layers"), [("gre-moled", 1), ("se-moled", CRUSHING_LAYERS)])
def test_motion_at_its_limits_agrees_with_the_solver(name, layers):
    protocol, phantom = load_protocol(name), scattered(np.random.default_rng(2), 10)
    conditions = Conditions(Motion((0.1, -0.1), np.radians(50)))
    expected = solve(protocol, phantom, conditions, layers)
    assert error(simulate(protocol, phantom, conditions), expected) < 0.02
    assert error(simulate(protocol, phantom, Conditions(Motion((0.1, -0.1)))), expected) > 0.2


@pytest.mark.parametrize("refocused", [False, True])
@pytest.mark.parametrize("time_bandwidth", [2, 4, 8])
def test_slice_profile_and_dephasing_agree_with_shaped_pulses(refocused, time_bandwidth):
    phantom = replace(scattered(np.random.default_rng(3), 8), b0_across=10.0)
    conditions = Conditions(time_bandwidth=time_bandwidth)
    expected = solve(small(refocused), phantom, conditions, layers=301, width=4)
    assert error(simulate(small(refocused), phantom, conditions), expected) < 0.02
    assert error(simulate(small(refocused), phantom), expected) > 0.05


@pytest.mark.parametrize("name", BUILT_IN_PROTOCOLS)
def test_the_default_is_within_one_percent_of_exact_on_a_head(name):
    affine = np.array([[0.86, 0, 0, -110], [0, 0.86, 0, -127], [0, 0, 1, 4], [0, 0, 0, 1]])
    head, ramp = make_head(0, (256, 256, 1), affine), np.linspace(-1, 1, 256)
    maps = (values[..., 0] for values in (head.m0, head.t1, head.t2, head.t2_prime))
    phantom, protocol = (
        Phantom(*maps, b0=100 * ramp[:, None] - 440 * head.fat[..., 0], b1=1 + 0.3 * ramp),
        load_protocol(name),
    )
    assert error(simulate(protocol, phantom), np.concatenate(simulate(protocol, phantom, exact=True))) < 0.01


def test_very_short_t2_gives_no_signal_and_no_overflow():
    phantom = replace(scattered(np.random.default_rng(4), 5), t2=2e-4, t2_prime=0.05)
    assert np.abs(simulate(load_protocol("se-moled"), phantom)[0]).max() < 1e-12


def test_b0_in_the_wrong_units_is_refused():
    with pytest.raises(UnsupportedSequenceError, match="units"):
        simulate(small(False), replace(scattered(np.random.default_rng(5), 5), b0=1e6))


@pytest.mark.parametrize("name", ["se-moled", "gre-moled"])
def test_the_command_matches_mrzero(data, quickmri, tmp_path, name):
    oracle = data / f"oracle/{name}"
    done = quickmri("signal", oracle.with_suffix(".seq"), oracle.with_suffix(".npz"), tmp_path / "out.npy", "--exact")
    assert done.returncode == 0, done.stderr
    got, expected = np.load(tmp_path / "out.npy"), np.load(oracle.with_suffix(".npz"))["signal"]
    assert error([got * np.exp(1j * np.angle(np.vdot(got, expected)))], expected) < 1e-4
