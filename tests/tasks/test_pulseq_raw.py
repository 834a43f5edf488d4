"""From a Pulseq file, through a simulated scanner and a raw file without counters or flags, to images and maps."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from ismrmrd.hdf5 import acquisition_dtype

from infra.errors import InputError
from infra.storage import locate
from models.kspace import to_image
from models.mapping.raw import regridded
from models.physics.signal import Phantom, simulate
from tasks.importing.settings import ImportSettings
from tasks.importing.stage import import_scan
from tasks.protocols.exporting import export_pulseq
from tasks.protocols.loading import load_protocol, read_protocol
from tasks.protocols.names import BUILT_IN_PROTOCOLS
from tasks.protocols.pulseq.playing import play_file
from tasks.protocols.settings import ScannerSettings
from tests.cohorts import run
from tests.mapping.scans import mapped, tissue, values_of, voxels
from tests.raw_files import RawFile, bit, coil_fields, raw_file
from tests.sequences import WAYS, Writer, write_moled

pytestmark = pytest.mark.filterwarnings("ignore:Definition FOV")
XML = raw_file(np.ones((1, 4, 4))).xml


def scanned(sequence, phantom, coils, delay):
    """Return each readout as (coils, samples)."""
    blocks, signals = read_protocol(sequence).pulseq.blocks, []
    for field in coil_fields(coils, phantom.m0.shape):
        seen = Phantom(**vars(phantom) | {"m0": phantom.m0 * np.abs(field), "receive_phase": np.angle(field)})
        signals.append(play_file(blocks, seen, gradient_delay=delay))
    return [np.stack(readout) for readout in zip(*signals, strict=True)]


def imported(folder, sequence, readouts, flags=0, **settings):
    heads = np.zeros(len(readouts), acquisition_dtype["head"])
    heads["flags"] = flags
    (folder / "raw.h5").unlink(missing_ok=True)
    path = RawFile(XML, heads, readouts).write(folder / "raw.h5")
    chosen = ImportSettings(protocol=sequence, subject="1", overwrite=True, **settings)
    import_scan(locate(path), locate(folder / "cohort"), chosen)
    magnitude, phase = (nib.load(next(folder.glob(f"cohort/*/anat/*part-{part}*.gz"))) for part in ("mag", "phase"))
    return magnitude.get_fdata() * np.exp(1j * phase.get_fdata()), magnitude.header.get_zooms()


def lopsided():
    x, y = np.ogrid[-1:1:64j, -1:1:64j]
    m0 = np.exp(-((((x - 0.1) / 0.65) ** 2 + ((y + 0.05) / 0.7) ** 2) ** 3)) * (1 + 0.4 * x - 0.2 * y)
    return Phantom(m0 * (m0 > 0.01), 0.5, 0.05, b0=4 * x + 0 * y)


def ideal(protocol, phantom):
    return np.stack([t.in_k_order(each) for t, each in zip(protocol.trains, simulate(protocol, phantom), strict=True)])


def distance(found, expected):
    return np.linalg.norm(np.abs(found) - np.abs(expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize("direction", [1, -1])
def test_regridding_gives_the_cartesian_samples_and_drops_what_lies_outside_the_field_of_view(direction):
    path = direction * 16.3 * np.sin(np.linspace(-np.pi / 2, np.pi / 2, 110))
    grid = np.arange(32) - 16

    def gaussian_at(position, k):
        return np.exp(-((k / 7) ** 2) - 2j * np.pi * k * position)

    acquired = gaussian_at(0.21, path) + gaussian_at(0.8, path)
    assert regridded(acquired[None, :, None], path[None], 32).ravel() == pytest.approx(
        gaussian_at(0.21, grid), abs=5e-3
    )


@pytest.mark.parametrize(
    ("way", "navigators"),
    [
        ("ramps", False),
        ("calibration train", False),
        ("calibration segments", True),
        ("calibration flash", True),
        ("everything", True),
    ],
)
def test_a_raw_scan_imports_to_the_image_of_its_protocol(tmp_path, way, navigators):
    sequence = write_moled(tmp_path / "moled.seq", **WAYS[way] | {"navigators": navigators})
    images, zooms = imported(tmp_path, sequence, scanned(sequence, lopsided(), 6, delay=4e-6))
    expected = to_image(ideal(load_protocol(sequence), lopsided())[0])
    assert distance(images[..., 0], expected) < 0.04
    assert zooms == pytest.approx((220 / 32, 220 / 32, 5 if way == "everything" else 4))


def test_slices_are_sorted_and_repetitions_and_noise_scans_told_apart(tmp_path):
    sequence = write_moled(tmp_path / "moled.seq", **WAYS["slices"])
    # The slices are played from -5 over 5 to 0 mm, and then again.
    gains = np.repeat([1, 3, 2, 10, 30, 20], 32)
    shot = scanned(write_moled(tmp_path / "one.seq"), lopsided(), 1, delay=0)
    readouts = [gain * readout for gain, readout in zip(gains, shot * 6, strict=True)]
    noise, flags = [np.ones((1, 256)), np.ones((1, 32))], [0, bit("NOISE_MEASUREMENT"), *[0] * len(readouts)]
    first, second = (imported(tmp_path, sequence, noise + readouts, flags, repetition=n)[0] for n in (1, 2))
    brightness = np.abs(np.concatenate([first, second], -1)).sum((0, 1))
    assert brightness / brightness[0] == pytest.approx([1, 2, 3, 10, 20, 30], rel=1e-3)
    for wrong, settings, cause in (
        (readouts, {"repetition": 3}, "only 2 repetition"),
        (readouts[:-1], {}, "191 readouts, and the sequence has 192"),
        (readouts + readouts, {}, "384 readouts"),
        ([np.repeat(each, 2, 1) for each in readouts], {}, "readout 1 has 64 samples"),
        (list(np.random.default_rng(0).normal(size=(192, 1, 32))), {}, "does not show"),
    ):
        with pytest.raises(InputError, match=cause):
            imported(tmp_path, sequence, wrong, **settings)
    with pytest.raises(InputError, match=r"needs the \.seq file"):
        imported(tmp_path, "se-moled", readouts)


def test_a_shot_with_reversed_blips_is_not_imported_as_the_protocols(tmp_path, monkeypatch):
    signs, lines = iter([-1, 1, 1]), Writer.lines
    monkeypatch.setattr(Writer, "lines", lambda writer, count, blip, acquire: lines(writer, count, blip * next(signs)))
    with pytest.raises(InputError, match="block 1: this shot's gradients are not those of the protocol"):
        imported(tmp_path, write_moled(tmp_path / "moled.seq", repetitions=3), [np.ones((1, 32))] * 96)


def test_skipped_lines_without_calibration_are_refused(tmp_path):
    sequence = write_moled(tmp_path / "moled.seq", acceleration=2)
    with pytest.raises(InputError, match="GRAPPA needs 8 neighbouring calibration lines"):
        imported(tmp_path, sequence, [np.ones((4, 32))] * 16)


def test_the_trains_of_a_written_file_keep_their_order_and_their_direction(tmp_path):
    oblong = Path(BUILT_IN_PROTOCOLS["mqmoled"]).read_text().replace("fov_mm: 220", "fov_mm: [260, 200]")
    (tmp_path / "oblong.yaml").write_text(oblong)
    protocol, x, y = load_protocol(str(tmp_path / "oblong.yaml")), *np.ogrid[-1:1:128j, -1:1:128j]
    m0 = np.exp(-((((x - 0.1) / 0.2) ** 2 + ((y - 0.2) / 0.2) ** 2) ** 2))
    phantom = Phantom(m0 * (m0 > 0.01), 1.0, 0.05, 0.1, b0=30.0)
    (sequence := tmp_path / "written.seq").write_text(export_pulseq(protocol, ScannerSettings(slices=1))[0])
    images = imported(tmp_path, str(sequence), scanned(str(sequence), phantom, 4, delay=1e-6))[0]
    expected = to_image(np.pad(ideal(protocol, phantom), ((0, 0), (0, 0), (1, 1))))
    assert max(distance(images[:, :, 0, train], expected[train]) for train in (0, 1)) < 0.03


def test_the_whole_circle_gives_the_map_of_an_ideal_scan(tmp_path, no_cluster):
    protocol, head = load_protocol("se-moled"), tissue("se-moled")
    phantom = Phantom(head.m0 * ~head.fat, head.t1, head.t2, 1 / np.maximum(head.r2_prime, 1e-3), b0=10.0)
    (sequence := tmp_path / "written.seq").write_text(export_pulseq(protocol, ScannerSettings(slices=1))[0])
    imported(tmp_path, str(sequence), scanned(str(sequence), phantom, 4, delay=1.2e-6))
    run(tmp_path / "out", cohort=str(tmp_path / "cohort"), infer={"model": "se-moled"})
    found = nib.load(next(tmp_path.glob("out/sub-1/anat/*desc-recon_T2map.nii.gz"))).get_fdata()[..., 0]
    expected, truth = values_of(mapped(tmp_path, voxels(ideal(protocol, phantom)), "se-moled")), head.t2[::2, ::2]
    inside = head.brain[::2, ::2] & (truth < 0.15)
    assert np.median(np.abs(found[inside] / expected[inside] - 1)) < 0.02
    assert np.median(found[inside]) == pytest.approx(np.median(truth[inside]), rel=0.08)
