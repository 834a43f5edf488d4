from dataclasses import replace

import numpy as np
import pytest

from models.kspace import to_image
from models.physics.noise import sample_noise
from models.physics.precision import T1, Region, encoded_maps, relative_bounds, t2star_of, trainable_maps
from models.physics.signal import Phantom, simulate
from tasks.protocols.described import ProtocolFile, build_protocol
from tasks.protocols.loading import load_protocol

T2 = np.array([0.08])


def described(times, refocusing, trains, matrix=128, flip=30):
    echoes = np.array([[16, 48], [-4, 16], [8, -16], [-16, -48]]) * matrix / 128
    pulses = [{"time_ms": time, "flip_deg": flip, "echo": echo} for time, echo in zip(times, echoes, strict=False)]
    content = {"fov_mm": 220, "slice_mm": 4, "matrix": [matrix] * 2, "pulses": pulses, "trains": trains}
    return build_protocol(ProtocolFile(**content, refocusing=[{"time_ms": time} for time in refocusing]), "test")


def test_the_bound_is_that_of_the_simulated_voxels_of_a_uniform_phantom():
    """The Fisher information here comes from finite differences of the simulator's images, with no list of echoes."""
    trains = [{"centre_ms": 64, "line_ms": 0.6}, {"centre_ms": 106, "line_ms": 0.6, "reversed_blips": True}]
    protocol, side = described([0, 10, 20, 30], [39], trains, matrix=64), 6

    def voxels(log_t2, log_t2star, log_m0, phase, b0, b1):
        t2, t2star = T2[0] * np.exp(log_t2), t2star_of(T2)[0] * np.exp(log_t2star)
        maps = np.full((128, 128), np.exp(log_m0) / 4), T1, t2, 1 / (1 / t2star - 1 / t2), b0, 1 + b1, phase
        signals = zip(protocol.trains, simulate(protocol, Phantom(*maps)), strict=True)
        return np.stack([to_image(train.in_k_order(signal))[29:35, 29:35] for train, signal in signals]).ravel()

    jacobian = np.array([(voxels(*step) - voxels(*-step)) / 0.04 for step in 0.02 * np.eye(6)])
    sigma = sample_noise(protocol, 0.02)[0] / 64
    expected = sigma * np.sqrt(np.diag(np.linalg.inv((jacobian.conj() @ jacobian.T).real)))
    bounds = relative_bounds(protocol, T2, Region(side * 0.22 / 64, 0.02))
    assert [bounds["t2"][0], bounds["t2star"][0]] == pytest.approx(expected[:2], rel=0.03)


@pytest.mark.parametrize(("name", "encoded"), [("se-moled", "t2"), ("gre-moled", "t2star")])
def test_three_degree_pulses_rank_far_below_thirty(name, encoded):
    strong = load_protocol(name)
    pulses = tuple(each if each.refocusing else replace(each, flip=np.radians(3)) for each in strong.pulses)
    weak = replace(strong, pulses=pulses)
    assert relative_bounds(weak, T2)[encoded] > 5 * relative_bounds(strong, T2)[encoded]
    assert (encoded_maps(strong), encoded_maps(weak), trainable_maps(weak)) == ((encoded,), (), (encoded,))


def test_a_train_in_which_both_decays_grow_together_encodes_neither():
    protocol = described([0, 8, 16, 24], [35], [{"centre_ms": 75, "line_ms": 0.6}])
    assert encoded_maps(protocol) == trainable_maps(protocol) == ()
    assert encoded_maps(load_protocol("mqmoled")) == ("t2", "t2star")


def test_one_echo_cannot_tell_decay_from_density():
    protocol = described([0], [], [{"centre_ms": 40, "line_ms": 0.4}])
    assert np.isinf(list(relative_bounds(protocol, T2).values())).all()
