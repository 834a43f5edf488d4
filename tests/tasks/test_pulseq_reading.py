import re
import time
from dataclasses import replace

import numpy as np
import pypulseq as pp
import pytest

from infra.errors import InputError
from models.physics.echoes import main_echoes, varying_decays
from models.physics.playback import PlayedPulse, play
from models.physics.protocol import Pulse, Readout
from models.physics.signal import Phantom, simulate
from tasks.protocols.inspection import describe
from tasks.protocols.loading import load_protocol, read_protocol
from tasks.protocols.pulseq.playing import play_file
from tasks.protocols.signals import signal_of
from tests.sequences import WAYS, Writer, write_moled

pytestmark = pytest.mark.filterwarnings("ignore:Definition FOV")
STRONG = pp.Opts(max_grad=200, grad_unit="mT/m", max_slew=2000, slew_unit="T/m/s")
NOTES = {
    "version 1.4": "state no use",
    "no uses": "state no use",
    "millimetres": "millimetres",
    "oversampling": "oversampled 2-fold",
    "ramps": "regridded to 32",
    "navigators": "3 readout.*navigators",
    "fat": "fat saturation",
    "dummies": "1 dummy",
    "slices": "3 slice.* 2 repetition",
    "partial Fourier": "partial Fourier",
    "calibration train": "1 shot.*calibration",
    "calibration segments": "2 shot.*calibration",
    "calibration flash": "12 shot.*calibration",
    "everything": "2-fold acceleration",
}


def blob(side=64):
    """A smooth object off the centre, in an uneven field."""
    x, y = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    m0 = np.exp(-((x - 0.2) ** 2 + (y + 0.1) ** 2) / 0.08)
    return Phantom(m0 * (m0 > 0.01), 0.9, 0.07 + 0.02 * x + 0 * y, 0.1, 8 * x * y, 0.9 + 0.1 * y + 0 * x)


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return read_protocol(write_moled(tmp_path_factory.mktemp("plain") / "plain.seq"))


def test_the_plain_file_has_the_echoes_that_were_designed(plain):
    echoes = main_echoes(plain.protocol)
    assert np.allclose([echo.position for echo in echoes], [(-4, -12), (2, -4), (-1, 4), (4, 12)], atol=0.01)
    # Each pulse's block lasts 2.14 ms and is followed by 8 ms, and each echo forms 8 lines after the one before.
    assert np.diff([echo.echo_time for echo in echoes]) == pytest.approx(0.01014 + 8e-3, abs=2e-4)
    assert varying_decays(plain.protocol) == ("t2",)


@pytest.mark.parametrize("way", NOTES)
def test_each_way_of_writing_one_sequence_gives_the_same_scan(tmp_path, plain, way):
    loaded = read_protocol(write_moled(tmp_path / "moled.seq", **WAYS[way]))
    protocol, expected = loaded.protocol, plain.protocol
    assert (protocol.matrix, protocol.field_of_view, protocol.slice_thickness) == ((32, 32), (0.22, 0.22), 0.004)
    times = [[echo.echo_time for echo in main_echoes(each)] for each in (protocol, expected)]
    assert times[0] == pytest.approx(times[1], abs=1e-4)
    ours, theirs = (each.trains[0].in_k_order(simulate(each, blob())[0]) for each in (protocol, expected))
    assert distance(ours, theirs[:, WAYS[way].get("skipped", 0) :]) < 5e-3
    assert re.search(NOTES[way], "\n".join(describe(loaded)))


@pytest.mark.parametrize("way", ["fat", "slices", "navigators"])
def test_the_raw_signal_of_a_first_shot_is_that_of_the_plain_file(tmp_path, plain, way):
    signal = signal_of(write_moled(tmp_path / "moled.seq", **WAYS[way]), blob(), exact=True)
    skipped = 3 * (way == "navigators")
    assert len(signal) == skipped + 32 * (6 if way == "slices" else 1)
    assert distance(signal[skipped:][:32], signal_of(plain.protocol, blob(), exact=True)) < 1e-3


def test_following_spins_and_summing_pathways_give_one_signal(plain):
    assert (
        distance(np.stack(play_file(plain.pulseq.blocks, blob())), signal_of(plain.protocol, blob(), exact=True)) < 1e-4
    )


def test_repeated_pulses_reach_the_steady_state_of_a_spoiled_gradient_echo():
    flip, repetition, t1 = 0.6, 0.3, 0.8
    pulses = [PlayedPulse(Pulse(n * repetition, flip), np.zeros(3)) for n in range(30)]
    last = Readout(np.array([29 * repetition + 1e-3]), np.zeros((1, 3)), 0.0)
    ((signal,),) = play(pulses, [last], Phantom(np.ones((1, 1)), t1, 0.01), (0.2, 0.2), 4e-3)
    recovery = np.exp(-repetition / t1)
    assert signal == pytest.approx(
        -1j * np.sin(flip) * (1 - recovery) / (1 - np.cos(flip) * recovery) * np.exp(-0.1), 1e-4
    )


def test_a_stimulated_echo_outlives_the_pause_between_shots():
    times, moments = [0, 0.01, 1.01], [0, 900, 5000]
    pulses = [PlayedPulse(Pulse(t, np.pi / 2), np.array([0, 0, k])) for t, k in zip(times, moments, strict=True)]
    echo = Readout(np.array([1.02]), np.array([[0, 0, 5900]]), 0.0)
    phantom = Phantom(np.ones((1, 1)), 2.0, 0.05, t2_prime=0.003, b0=17.0)
    ((signal,),) = play(pulses, [echo], phantom, (0.2, 0.2), 4e-3)
    assert abs(signal) == pytest.approx(0.5 * np.exp(-0.02 / 0.05 - 1 / 2), 1e-4)


def write_epi(path, fault=None, ramps=False):
    """A slice-selective sinc excitation and an 8-line train with alternating receiver phase."""
    sequence, step = pp.Sequence(STRONG), 1 / 0.2
    rf, select, rephase = pp.make_sinc_pulse(
        0.7, duration=2e-3, slice_thickness=5e-3, system=STRONG, return_gz=True, use="excitation"
    )
    sequence.add_block(
        rf, select, *([pp.make_trapezoid("x", area=50, duration=2e-3, system=STRONG)] if fault == "overlaps" else [])
    )
    sequence.add_block(rephase, *(pp.make_trapezoid(axis, area=-4 * step, system=STRONG) for axis in "xy"))
    for line in range(8):
        read = pp.make_trapezoid("x", flat_area=(-1) ** line * 10 * step, flat_time=4e-4, rise_time=1e-4, system=STRONG)
        adc = pp.make_adc(
            10,
            duration=6e-4 if ramps else 4e-4,
            delay=0 if ramps or fault == "lopsided" else 1e-4,
            phase_offset=0.5 * line,
            system=STRONG,
        )
        sequence.add_block(
            read, adc, *([pp.make_trapezoid("y", area=9, duration=6e-4, system=STRONG)] if fault == "spiral" else [])
        )
        sequence.add_block(pp.make_trapezoid("y", area=step, duration=1e-4, system=STRONG))
    sequence.set_definition("FOV", [0.2, 0.2, 5e-3])
    sequence.write(str(path))
    return sequence


@pytest.mark.parametrize("ramps", [False, True])
def test_a_file_gives_the_signal_of_its_own_trajectory(tmp_path, ramps):
    k, _, excited, _, times = write_epi(tmp_path / "epi.seq", ramps=ramps).calculate_kspace()
    m0 = np.zeros((20, 20))
    m0[13, 4] = 1
    elapsed = times - excited[0]
    turns = np.array([0.03, -0.06]) @ k[:2] + 25 * elapsed
    expected = -1j * np.sin(0.7) * np.exp(-elapsed / 0.05 - 2j * np.pi * turns - 0.5j * np.arange(8).repeat(10))
    signal = signal_of(str(tmp_path / "epi.seq"), Phantom(m0, 1.0, 0.05, b0=25.0), exact=True)
    assert signal.ravel() == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(("fault", "block"), [("spiral", 3), ("lopsided", 3), ("overlaps", 1)])
def test_what_cannot_be_modelled_is_refused_by_block_and_cause(tmp_path, fault, block):
    write_epi(tmp_path / "epi.seq", fault)
    with pytest.raises(InputError, match=rf"epi\.seq: block {block}: .*{fault}"):
        load_protocol(str(tmp_path / "epi.seq"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fov": (0.22, 0.3, 0.004)}, "correct the FOV"),
        ({"fov": (0.3, 0.22, 0.004)}, "correct the FOV"),
        ({"fov": None, "oversampling": 2}, "add the FOV"),
    ],
)
def test_a_field_of_view_that_the_trains_contradict_is_refused(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        load_protocol(write_moled(tmp_path / "moled.seq", **options))


@pytest.mark.parametrize("is_within", [False, True])
def test_calibration_lines_may_follow_a_train_and_not_interrupt_it(tmp_path, monkeypatch, is_within):
    def lines(writer, count, blip, acquire):
        if is_within:
            return [original(writer, count, blip) for count, blip in ((6, 2), (8, 1), (6, 2))]
        original(writer, count, blip)
        writer.add(pp.make_trapezoid("y", area=-22 / 0.22, duration=1e-3))
        return original(writer, 12, 1)

    original = Writer.lines
    monkeypatch.setattr(Writer, "lines", lines)
    path = write_moled(tmp_path / "moled.seq", acceleration=2)
    if is_within:
        with pytest.raises(InputError, match="calibration lines need a shot of their own"):
            load_protocol(path)
    else:
        assert [train.lines for train in load_protocol(path).trains] == [32]
        assert "- Left out 12 closely spaced lines, taken for calibration." in describe(read_protocol(path))


def test_blips_that_straddle_the_lines_give_the_same_echoes(tmp_path, monkeypatch, plain):
    """Pulseq's own ramp-sampled EPI plays half of each blip on either side of a block's edge."""

    def lines(writer, count, blip, acquire):
        peak, read = blip / 0.22 / 5e-5, pp.make_trapezoid("x", area=writer.area, duration=1e-3, rise_time=2e-4)
        for line in range(count):
            corners = {
                "times": np.array([0, 5e-5, 9.5e-4, 1e-3]),
                "amplitudes": np.array([line > 0, 0, 0, line < 31]) * peak,
            }
            adc = pp.make_adc(80, duration=9.6e-4, delay=2e-5)
            writer.add(pp.scale_grad(read, (-1) ** line), adc, pp.make_extended_trapezoid("y", **corners))

    monkeypatch.setattr(Writer, "lines", lines)
    protocol = load_protocol(write_moled(tmp_path / "moled.seq", ramps=True))
    assert protocol.matrix == (32, 32)
    ours, theirs = (
        [(*e.position, 1e3 * e.echo_time) for e in main_echoes(each)] for each in (protocol, plain.protocol)
    )
    assert np.allclose(ours, theirs, atol=0.2)


@pytest.mark.parametrize(("version", "extension"), [("2\nrevision 1", ""), ("3\nrevision 1", " 0")])
def test_an_old_file_with_delay_events_and_a_shape_that_did_not_compress_is_read(tmp_path, version, extension):
    lines = [f"0 0 {3 + line % 2} 0 0 1" if part else "0 0 0 5 0 0" for line in range(8) for part in (1, 0)]
    rows = enumerate(["0 1 0 0 0 0", "1 0 1 2 0 0", *lines], 1)
    sections = {
        "VERSION": f"major 1\nminor {version}",
        "BLOCKS": "\n".join(f"{number} {row}{extension}" for number, row in rows),
        "RF": "1 50000 1 2 0 0 0",
        "TRAP": "1 -27500 100 900 100 0\n2 -20000 100 900 100 0\n3 100000 100 400 100 0\n4 -100000 100 400 100 0\n"
        "5 50000 100 0 100 0",
        "ADC": "1 8 50000 100 0 0",
        "DELAYS": "1 5000",
        # Old shapes hold differences, so this pulse has the samples 0.25, 1, 0.5 and 0.25.
        "SHAPES": "\nshape_id 1\nnum_samples 4\n0.25\n0.75\n-0.5\n-0.25\n\nshape_id 2\nnum_samples 4\n0\n0\n2",
    }
    (tmp_path / "old.seq").write_text("".join(f"[{name}]\n{rows}\n\n" for name, rows in sections.items()))
    protocol = load_protocol(str(tmp_path / "old.seq"))
    ((pulse,), (echo,)) = protocol.pulses, main_echoes(protocol)
    assert pulse.flip == pytest.approx(2 * np.pi * 50000 * 2e-6) and protocol.field_of_view == pytest.approx((0.2, 0.2))
    assert echo.position == pytest.approx((0, 0), abs=1e-6) and echo.echo_time == pytest.approx(8.53e-3, abs=1e-5)


DAMAGES = {
    "empty": lambda text: "",
    "cut short": lambda text: text[: len(text) // 2],
    "no version": lambda text: text.replace("[VERSION]", "[OTHER]"),
    "a missing event": lambda text: re.sub(r"(\[TRAP\]\n).*\n", r"\1", text),
    "a missing shape": lambda text: text[: text.index("[SHAPES]")],
    "a word for a number": lambda text: re.sub(r"(\[ADC\]\n1) 32", r"\1 many", text),
    "not a number": lambda text: re.sub(r"(\[TRAP\]\n *\d+) +\S+", r"\1 nan", text),
    "no samples": lambda text: re.sub(r"(\[ADC\]\n1) 32", r"\1 0", text),
    "a billion samples": lambda text: re.sub(r"(\[ADC\]\n1) 32", r"\1 1000000000", text),
    "a huge shape": lambda text: text.replace("num_samples 2000", "num_samples 2000000000"),
    "a huge run in a shape": lambda text: re.sub(r"(num_samples 2000\n)", r"\g<1>0\n0\n9000000000\n", text),
    "too many pulses": lambda text: text.replace("[BLOCKS]\n", "[BLOCKS]\n" + "1 214 1 0 0 1 0 0\n" * 5000),
    "an endless line": lambda text: text.replace("[BLOCKS]\n", "[BLOCKS]\n" + "1 " * 5_000_000),
    "too many readouts": lambda text: text.replace(
        "\n\n# Format of RF", "".join(f"\n{n} 80 0 0 0 0 1 0" for n in range(999, 9999)) + "\n\n#"
    ),
    "too many blocks": lambda text: text.replace("[BLOCKS]\n", "[BLOCKS]\n" + "1 1 0 0 0 0 0 0\n" * 60_000),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_or_huge_file_is_refused_quickly(tmp_path, damage):
    write_moled(path := tmp_path / "moled.seq")
    path.write_text(DAMAGES[damage](path.read_text()))
    start = time.process_time()
    with pytest.raises(InputError, match=r"moled\.seq: "):
        load_protocol(str(path))
    assert time.process_time() - start < 2


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(tmp_path, plain):
    write_moled(path := tmp_path / "moled.seq")
    path.write_text(path.read_text().rstrip(), "utf-8-sig", newline="\r\n")
    assert replace(load_protocol(str(path)), name="plain") == plain.protocol
