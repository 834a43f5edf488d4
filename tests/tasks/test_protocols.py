from dataclasses import asdict
from pathlib import Path

import numpy as np
import pypulseq as pp
import pytest

from infra.errors import InputError
from models.physics.echoes import main_echoes, varying_decays
from models.physics.protocol import Protocol
from models.physics.signal import Phantom, simulate
from tasks.protocols.loading import load_protocol

EXAMPLE = Path(__file__).parents[2] / "examples/my-protocol.yaml"
SYSTEM = pp.Opts(max_grad=200, grad_unit="mT/m", max_slew=2000, slew_unit="T/m/s")


@pytest.mark.parametrize(
    ("name", "times", "maps"),
    [
        ("se-moled", [22, 52, 82, 111], ("t2",)),
        ("gre-moled", [10, 31, 52, 75], ("t2star",)),
        ("gre-moled-sage", [9, 28, 45, 64], ("t2star",)),
        ("mqmoled", [18, 38, 59, 79, 91, 91, 91, 91], ("t2", "t2star")),
    ],
)
def test_built_in_protocols_have_their_published_echoes(name, times, maps):
    protocol = load_protocol(name)
    echoes = main_echoes(protocol)
    assert [echo.echo_time * 1e3 for echo in echoes] == pytest.approx(times, abs=0.7)
    assert np.round([echo.position for echo in echoes[:4]]).tolist() == [[-16, -48], [6, -16], [-5, 16], [17, 47]]
    assert varying_decays(protocol) == maps and Protocol.from_json(asdict(protocol)) == protocol


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("centre_ms: 89", "centre_ms: 80", "overlaps"),
        ("time_ms: 14.5", "time_ms: 0", "overlaps"),
        ("line_ms: 0.465", "line_ms: 0.465, readout_ms: 0.6", "overlaps"),
        ("flip_deg: 30", "flip: 30", "did you mean 'flip_deg'"),
        ("fov_mm: 220", "fov_mm: 0.22", "fov_mm"),
        (
            "pulses:\n",
            "pulses:\n" + "".join(f"  - {{time_ms: {t}, flip_deg: 9, echo: [0, 0]}}\n" for t in range(-9, 0)),
            "too many",
        ),
    ],
    ids=lambda value: value[:16],
)
def test_a_yaml_protocol_outside_the_model_is_refused(tmp_path, old, new, cause):
    (tmp_path / "p.yaml").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match=rf"p\.yaml: .*{cause}"):
        load_protocol(str(tmp_path / "p.yaml"))


def write_epi(path, fault=None):
    """A slice-selective sinc excitation and an 8-line train with alternating receiver phase."""
    sequence, step = pp.Sequence(SYSTEM), 1 / 0.2
    rf, select, rephase = pp.make_sinc_pulse(
        0.7, duration=2e-3, slice_thickness=5e-3, system=SYSTEM, return_gz=True, use="excitation"
    )
    sequence.add_block(
        rf, select, *([pp.make_trapezoid("x", area=50, duration=2e-3, system=SYSTEM)] if fault == "overlaps" else [])
    )
    sequence.add_block(rephase, *(pp.make_trapezoid(axis, area=-4 * step, system=SYSTEM) for axis in "xy"))
    for line in range(8):
        read = pp.make_trapezoid("x", flat_area=(-1) ** line * 10 * step, flat_time=4e-4, rise_time=1e-4, system=SYSTEM)
        adc = pp.make_adc(
            10, duration=4e-4, delay=0 if fault == "ramp" else 1e-4, phase_offset=0.5 * line, system=SYSTEM
        )
        sequence.add_block(
            read, adc, *([pp.make_trapezoid("y", area=9, duration=6e-4, system=SYSTEM)] if fault == "spiral" else [])
        )
        sequence.add_block(pp.make_trapezoid("y", area=step, duration=1e-4, system=SYSTEM))
    sequence.set_definition("FOV", [0.2, 0.2, 5e-3])
    sequence.write(str(path))
    return sequence


def test_a_pulseq_file_gives_the_signal_of_its_own_trajectory(tmp_path):
    k, _, excited, _, times = write_epi(tmp_path / "epi.seq").calculate_kspace()
    m0 = np.zeros((20, 20))
    m0[13, 4] = 1
    elapsed = times - excited[0]
    turns = np.array([0.03, -0.06]) @ k[:2] + 25 * elapsed
    expected = -1j * np.sin(0.7) * np.exp(-elapsed / 0.05 - 2j * np.pi * turns - 0.5j * np.arange(8).repeat(10))
    (signal,) = simulate(load_protocol(str(tmp_path / "epi.seq")), Phantom(m0, 1.0, 0.05, b0=25.0), exact=True)
    assert signal.ravel() == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("fault", ["spiral", "ramp", "overlaps"])
def test_a_pulseq_file_outside_the_model_is_refused(tmp_path, fault):
    write_epi(tmp_path / "epi.seq", fault)
    with pytest.raises(InputError, match=rf"epi\.seq: .*{fault}"):
        load_protocol(str(tmp_path / "epi.seq"))
