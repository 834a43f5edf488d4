from dataclasses import replace

import numpy as np
import pypulseq as pp
import pytest

from flows.protocol_commands import protocol as protocol_command
from infra.errors import InputError
from models.physics.echoes import main_echoes
from models.physics.signal import Phantom, simulate
from tasks.protocols.exporting import export_pulseq
from tasks.protocols.loading import load_protocol
from tasks.protocols.names import BUILT_IN_PROTOCOLS
from tasks.protocols.settings import ScannerSettings
from tests.sequences import WAYS, write_moled

THREE = ScannerSettings(slices=3)


def written(tmp_path, protocol, settings=THREE):
    (path := tmp_path / "written.seq").write_text(export_pulseq(protocol, settings)[0])
    sequence = pp.Sequence(pp.Opts(rf_dead_time=1e-4, rf_ringdown_time=3e-5, adc_dead_time=1e-5))
    sequence.read(str(path))
    return sequence, load_protocol(str(path))


def peaks(sequence):
    """The largest gradient in mT/m and slew rate in T/m/s, from pypulseq's own waveforms."""
    waves = sequence.waveforms()
    gradient = max(np.abs(wave[1]).max() for wave in waves)
    return gradient / 42.576e3, max(np.abs(np.diff(wave[1]) / np.diff(wave[0])).max() for wave in waves) / 42.576e6


@pytest.mark.parametrize("name", BUILT_IN_PROTOCOLS)
def test_a_shipped_protocol_is_written_within_the_limits_and_reads_back(tmp_path, name):
    protocol = load_protocol(name)
    sequence, back = written(tmp_path, protocol)
    assert sequence.check_timing() == (True, [])
    assert np.less_equal(peaks(sequence), (80, 200)).all()
    ours, theirs = (sorted(main_echoes(each), key=lambda echo: (echo.train, echo.pulse)) for each in (back, protocol))
    assert [echo.echo_time for echo in ours] == pytest.approx([echo.echo_time for echo in theirs], abs=1e-4)
    assert back.name == name
    assert (back.matrix, back.slice_thickness) == (protocol.matrix, protocol.slice_thickness)
    m0 = np.zeros((16, 16))
    m0[5, 10], m0[9, 7] = 1, 0.5
    signals = (simulate(each, Phantom(m0, 1.0, 0.08, 0.1, b0=5.0, b1=0.9), exact=True) for each in (back, protocol))
    for ours, theirs in zip(*signals, strict=True):
        assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)


def test_labels_number_the_lines_that_the_gradients_reach(tmp_path):
    sequence, _ = written(tmp_path, load_protocol("mqmoled"))
    labels = sequence.evaluate_labels(evolution="adc")
    k = sequence.calculate_kspace()[0].reshape(3, len(labels["LIN"]), -1)
    assert np.array_equal(labels["REV"], k[0, :, 0] > k[0, :, -1])
    assert [int(number) for number in labels["SLC"][labels["NAV"] == 1][::3]] == [0, 2, 1, 0, 2, 1]
    for is_calibration, train, lines in (
        (1, 0, range(47, 79)),
        (1, 1, range(78, 46, -1)),
        (0, 0, range(0, 126, 2)),
        (0, 1, range(125, 0, -2)),
    ):
        chosen = (labels["SLC"] == 1) & (labels["NAV"] == 0) & (labels["REF"] == is_calibration)
        chosen &= labels["ECO"] == train
        assert labels["LIN"][chosen].tolist() == list(lines)
        assert np.diff(k[1, chosen, 0]) * 0.22 == pytest.approx(np.diff(lines), abs=1e-3)


def test_slices_and_fat_get_their_frequencies(tmp_path):
    sequence, _ = written(tmp_path, load_protocol("gre-moled"), ScannerSettings(slices=3, slice_gap=0.5, field_t=7))
    blocks = [block for block in map(sequence.get_block, sequence.block_events) if block.rf]
    assert {round(1e3 * block.rf.freq_offset / block.gz.amplitude, 3) for block in blocks if block.gz} == {-6, 0, 6}
    fat = [block.rf.freq_offset for block in blocks if block.rf.use == "saturation"]
    assert fat == pytest.approx([-3.45 * 7 * 42.576] * 6, rel=1e-4)


def test_a_users_own_pulseq_file_is_written_for_weaker_gradients(tmp_path):
    protocol = load_protocol(write_moled(tmp_path / "own.seq", **WAYS["navigators"]))
    sequence, back = written(tmp_path, protocol, ScannerSettings(slices=1, max_gradient_mt_m=45, max_slew_t_m_s=150))
    assert np.less_equal(peaks(sequence), (45, 150)).all()
    assert np.allclose(*([echo.position for echo in main_echoes(each)] for each in (back, protocol)), atol=0.01)


def test_timings_that_cannot_be_met_are_named_with_what_they_lack():
    protocol = load_protocol("gre-moled")
    with pytest.raises(InputError, match=r"50 T/m/s: train 1 needs 0\.545 ms a line, which is 0\.08 ms more"):
        export_pulseq(protocol, ScannerSettings(max_slew_t_m_s=50))
    with pytest.raises(InputError, match=r"90 slices need a repetition time of 8\.\d+ s"):
        export_pulseq(protocol, ScannerSettings(slices=90))

    def with_first_pulse_at(time):
        return replace(protocol, pulses=(replace(protocol.pulses[0], time=time), *protocol.pulses[1:]))

    with pytest.raises(InputError, match=r"pulse 2 comes (\S+) ms too soon after pulse 1$") as refusal:
        export_pulseq(with_first_pulse_at(0.008), THREE)
    lacking = float(str(refusal.value).split("comes ")[1].split()[0]) / 1e3
    assert export_pulseq(with_first_pulse_at(0.008 - lacking), THREE)
    with pytest.raises(InputError, match=r"0\.01 ms too soon"):
        export_pulseq(with_first_pulse_at(0.008 - lacking + 1e-5), THREE)


def test_the_command_compares_and_writes_and_spares_a_users_file(tmp_path, capsys):
    own, new, plot = (tmp_path / name for name in ("own.seq", "new.seq", "bounds.png"))
    own.write_text("mine")
    with pytest.raises(InputError, match="is in the way"):
        protocol_command("se-moled", write_pulseq=str(own), scanner=THREE)
    assert own.read_text() == "mine"
    for name in ("se-moled", "gre-moled"):
        protocol_command(name, write_pulseq=str(new), scanner=THREE)
    capsys.readouterr()
    protocol_command("se-moled", compare=[str(new)], plot=str(plot))
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.endswith(("yes", "no"))]
    assert [(row[0].replace(str(new), "new"), row[-1]) for row in rows] == [
        ("se-moled", "yes"),
        ("new", "no"),
        ("new", "yes"),
        ("se-moled", "no"),
    ]
    assert plot.read_bytes().startswith(b"\x89PNG")
