"""A MOLED scan is mapped rightly, corrected, or refused with its true cause."""

import io
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from infra.errors import InputError
from models.kspace import fit_matrix
from models.metrics import map_errors
from tasks.methods.mapping.compatibility import protocol_difference
from tasks.pictures.moled import moled_row
from tasks.protocols.loading import load_protocol
from tasks.protocols.names import BUILT_IN_PROTOCOLS
from tests.mapping.scans import SAGE, bundle_named, mapped, sample, values_of, voxels

TRAINING_COMMANDS = "quickmri simulate .*quickmri train mapping"


def region_error(estimate, truth, brain):
    return map_errors(estimate[None], truth[None], brain[None])["region_error"]


def change_in_brain(result, folder):
    brain, plain = sample().labels["brain"], values_of(mapped(folder, voxels(sample().kspace)))
    return np.abs(values_of(result)[brain] / plain[brain] - 1).mean()


@pytest.mark.parametrize(("model", "label"), [("se-moled", "t2"), ("gre-moled", "t2star"), (SAGE, "t2star")])
def test_a_sound_scan_gives_its_map_in_seconds_without_a_doubt(model, label, tmp_path):
    scan = sample(model)
    result = mapped(tmp_path, voxels(scan.kspace), model)
    assert region_error(values_of(result), scan.labels[label], scan.labels["brain"]) < 0.1
    assert not result.judgement.doubts
    assert list(result.images) == bundle_named(model).method.result_endings(bundle_named(model).card)
    assert Image.open(io.BytesIO(result.draw())).format == "JPEG"


def test_the_real_exam_is_done_without_a_doubt(data, tmp_path):
    stem = data / "gre-moled/sub-01/anat/sub-01_acq-moled_part"
    parts = {part: nib.load(f"{stem}-{part}_T2starw.nii.gz").get_fdata(dtype="f4") for part in ("mag", "phase")}
    assert not mapped(tmp_path, parts).judgement.doubts


@pytest.mark.parametrize("flags", list(product((False, True), repeat=3)))
def test_a_map_overlays_its_scan_however_that_is_stored(flags, tmp_path):
    def turned(values):
        values = values[::-1] if flags[0] else values
        return values.swapaxes(0, 1) if flags[1] else values

    images, labels = voxels(sample().kspace), sample().labels
    estimate = values_of(mapped(tmp_path, turned(images.conj() if flags[2] else images)))
    truth, brain = turned(labels["t2star"]), turned(labels["brain"])
    assert region_error(estimate, truth, brain) < 0.1
    assert np.corrcoef(np.log(estimate[brain] + 0.01), np.log(truth[brain]))[0, 1] > 0.75


def test_a_zero_padded_scan_gives_the_same_map(tmp_path):
    result = mapped(tmp_path, voxels(fit_matrix(sample().kspace, (256, 256))), spacing=(220 / 256, 220 / 256, 4))
    plain, brain = values_of(mapped(tmp_path, voxels(sample().kspace))), sample().labels["brain"]
    assert np.abs(values_of(result)[::2, ::2][brain] / plain[brain] - 1).mean() < 0.005


@pytest.mark.parametrize("axes", ["both", "phase", "readout"])
def test_a_filtered_scan_is_refused(axes, tmp_path):
    window = np.hamming(128).astype(np.float32)
    weights = {"both": np.outer(window, window), "phase": window, "readout": window[:, None]}[axes]
    with pytest.raises(InputError, match=r"filtered.*filters off"):
        mapped(tmp_path, voxels(sample().kspace * weights))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"spacing": (300 / 128, 300 / 128, 4)}, f"field of view of 300 x 300 mm.*{TRAINING_COMMANDS}"),
        ({"spacing": (220 / 128, 190 / 128, 4)}, "field of view of 190 x 220 mm"),
        ({"spacing": (220 / 128, 220 / 128, 10)}, f"10 mm apart.*state it there.*{TRAINING_COMMANDS}"),
        ({"sidecar": {"SliceThickness": 10}}, f"SliceThickness is 10 mm.*{TRAINING_COMMANDS}"),
        ({"sidecar": {"SliceThickness": 2}}, "SliceThickness is 2 mm"),
        ({"sidecar": {"MagneticFieldStrength": 7}}, f"7 T.*--protocol {SAGE}.*fat-hz=-1027"),
        ({"sidecar": {"MagneticFieldStrength": 1.5}}, "1.5 T"),
        ({"sidecar": {"FlipAngle": 60}}, f"FlipAngle is 60.*{TRAINING_COMMANDS}"),
        ({"sidecar": {"FlipAngle": "steep"}}, "must be numeric"),
        ({"suffix": "T2w"}, "its suffix is T2w"),
        ({"sidecar": {"MOLEDProtocol": "gre-moled"}}, "give --model gre-moled$"),
        ({"sidecar": {"MOLEDProtocol": "ours"}}, TRAINING_COMMANDS),
        ({"sidecar": {"MOLEDEchoTimes": [0.022, 0.052, 0.082, 0.111]}}, "give --model se-moled"),
        ({"sidecar": {"MOLEDProtocol": None}}, "give --protocol"),
    ],
)
def test_a_scan_that_the_bundle_is_not_for_is_refused(how, message, tmp_path):
    with pytest.raises(InputError, match=message):
        mapped(tmp_path, voxels(sample().kspace), **how)


def test_what_lies_within_the_bundles_limits_is_mapped(tmp_path):
    stated = {"SliceThickness": 4, "MagneticFieldStrength": 2.89, "FlipAngle": 30, "RepetitionTime": 6}
    how = {"sidecar": stated, "spacing": (1.8, 1.8, 10), "suffix": "T2w", "in_bids": False}
    assert not mapped(tmp_path, voxels(sample().kspace), **how).judgement.doubts
    doubts = mapped(
        tmp_path, voxels(sample().kspace), sidecar={"SliceThickness": 6, "RepetitionTime": 0.5}
    ).judgement.doubts
    assert ["RepetitionTime" in doubts[0], "SliceThickness" in doubts[1]] == [True, True]


def test_a_protocol_with_other_pulses_does_not_pass_for_the_bundles(tmp_path):
    bundle, path = bundle_named(SAGE), tmp_path / "steep.yaml"
    with open(BUILT_IN_PROTOCOLS[SAGE]) as original:
        path.write_text(original.read().replace("flip_deg: 30", "flip_deg: 60"))
    with pytest.raises(InputError, match=r"flip angles of 60.*--protocol \S*steep.yaml"):
        bundle.method.find_scans([], bundle, SimpleNamespace(protocol=str(path)))
    own = bundle.card.protocol
    assert not protocol_difference(load_protocol(SAGE), own)
    assert "field of view" in protocol_difference(replace(own, field_of_view=(0.3, 0.3)), own)


def test_an_overflowed_magnitude_is_restored(tmp_path):
    images = voxels(sample().kspace)
    counts = np.round(np.abs(images) * 32767 / np.percentile(np.abs(images), 98.6)).astype(np.uint16)
    result = mapped(tmp_path, {"mag": counts.view(np.int16), "phase": np.angle(images)})
    assert change_in_brain(result, tmp_path) < 0.003
    assert f"restored {(counts > 32767).sum()} voxels" in next(iter(result.images.values())).metadata["Corrections"][0]


@pytest.mark.parametrize("per_radian", [1000, 180 / np.pi, 4096 / np.pi, 1 / np.pi])
def test_the_phases_unit_is_read_from_its_range_whatever_the_sidecar_says(per_radian, tmp_path):
    images = voxels(sample().kspace)
    phase = np.angle(images) * np.float32(per_radian)
    phase[3, 3] = 40 * per_radian
    result = mapped(tmp_path, {"mag": np.abs(images), "phase": phase}, sidecar={"Units": "rad"})
    assert change_in_brain(result, tmp_path) < 0.003


def test_an_unwrapped_phase_is_taken_in_radians(tmp_path):
    images = voxels(sample().kspace)
    parts = {"mag": np.abs(images), "phase": np.unwrap(np.angle(images), axis=1)}
    assert change_in_brain(mapped(tmp_path, parts, sidecar={"Units": "rad"}), tmp_path) < 0.003


@pytest.mark.parametrize("place", [(64, 60), (3, 3)])
def test_one_bright_voxel_does_not_change_the_map(place, tmp_path):
    images = voxels(sample().kspace)
    images[place] = 1000 * np.abs(images).max()
    assert change_in_brain(mapped(tmp_path, images), tmp_path) < 0.005


def test_what_is_no_moled_scan_is_named(tmp_path):
    images = voxels(sample().kspace)
    anatomy = sample().labels["t2"][..., None] * np.complex64(np.exp(0.3j))
    cases = {"magnitude only": np.abs(images), "does not show": anatomy, "runs": np.stack([images] * 3, -1)}
    for cause, parts in cases.items():
        with pytest.raises(InputError, match=cause):
            mapped(tmp_path, parts)


@pytest.mark.parametrize("background", [0, 0.1, 0.3, 3])
def test_pictures_never_show_the_skin(background):
    scan, rng = sample(), np.random.default_rng(0)
    noise = rng.standard_normal((*scan.kspace.shape, 2)).view(complex)[..., 0]
    kspace = scan.kspace + background * np.abs(voxels(scan.kspace)).max() * 128 / 3 * noise
    _, image, times = moled_row(kspace, {"t2": np.ones((128, 128))}, (1.72, 1.72))
    depth_mm = (
        ndimage.distance_transform_edt(ndimage.binary_fill_holes(ndimage.binary_closing(scan.labels["m0"] > 0))) * 1.72
    )
    assert not image.plane[depth_mm < 6].any() and not times.plane[depth_mm < 6].any()
    assert background > 0.3 or times.plane[depth_mm > 35].all()
