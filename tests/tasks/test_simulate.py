from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage

from infra.arrays import Arrays
from infra.errors import InputError
from infra.storage import locate
from models.kspace import to_image, to_kspace
from models.mapping.network import Mapper, MappingSpec, to_logs
from models.networks.spec import MAPPING_NETWORKS
from models.physics.echoes import echoes
from tasks.methods.mapping.settings import MappingSettings
from tasks.methods.mapping.training import MappingTask
from tasks.protocols.loading import load_protocol
from tasks.simulate import samples
from tasks.simulated_set import open_simulated_set
from tasks.synthesis.scanner import add_ghost, scan
from tasks.synthesis.settings import Nonidealities
from tasks.synthesis.tissue import Tissue
from tasks.trainer.stream import Share
from tests.cohorts import anat, head, images, outcomes, reasons, run, save

pytestmark = pytest.mark.usefixtures("no_cluster")
ZEROS = (
    "noise",
    "b0_texture_hz",
    "pulse_phase_deg",
    "b0_hz",
    "shift_error",
    "echo_offset",
    "through_slice_hz",
    "receive_phase_rad",
    "shading",
    "fat",
)
PERFECT = dict.fromkeys((*ZEROS, "translating_share", "rotating_share", "ghost_share"), 0) | {
    "b1": 1,
    "time_bandwidth": "ideal",
}


def simulate(root, count, **changes):
    section = {
        "protocol": "se-moled",
        "samples": count,
        "templates": (root / "in").url,
        "nonidealities": PERFECT,
        "phantom_share": 0,
    }
    return run(root / "out", simulate=section | changes)


def disc():
    inside = np.hypot(*np.ogrid[-128:128, -128:128]) < 70
    return Tissue(inside * 1.0, np.full(inside.shape, 0.08), np.full(inside.shape, 5.0), inside & False, inside)


def centre(image):
    """Of the outline, since overlapping echoes shade the inside."""
    smooth = ndimage.gaussian_filter(np.abs(image), 1.5)
    return np.array(ndimage.center_of_mass(smooth > 0.4 * np.median(smooth[50:78, 50:78])))


def test_a_set_grows_resumes_and_is_the_same_however_it_was_made(place, monkeypatch):
    save(anat(place / "in", "1", "T2w.nii.gz"), images(1)[1])
    made, sample = [], samples.Generator.sample
    monkeypatch.setattr(samples.Generator, "sample", lambda self, index: made.append(index) or sample(self, index))
    simulate(place, 50)
    made.clear()
    assert outcomes(simulate(place, 53), "simulate").items() >= {"shard-000001": "done"}.items()
    assert made == [50, 51, 52]
    before = open_simulated_set(place / "out/simulated").arrays.read("kspace")
    (place / "out/simulated/samples.zarr/t2/c/0/0/0").delete()
    with pytest.raises(InputError, match="missing or damaged"):
        open_simulated_set(place / "out/simulated")
    assert (
        outcomes(simulate(place, 53), "simulate").items() >= {"shard-000000": "done", "shard-000001": "reused"}.items()
    )
    assert (
        np.array_equal(open_simulated_set(place / "out/simulated").arrays.read("kspace"), before)
        and before.any((1, 2, 3)).all()
    )


def test_an_ixi_pair_gives_back_its_t2_and_feeds_pretraining(tmp_path):
    root, inside = locate(tmp_path), head(1).m0 > 0
    for number, t2 in ((2, 0.06), (3, 0.11)):
        for name, echo_time in (("PD", 0.008), ("T2", 0.1)):
            save(root / f"in/IXI00{number}-Guys-0828-{name}.nii.gz", np.float32(900 * inside * np.exp(-echo_time / t2)))
    simulate(root, 4, vary_contrast=False, lesion_share=0)
    data = open_simulated_set(root / "out/simulated")
    labels, brain = data.arrays.read("t2"), data.arrays.read("brain")
    assert [np.median(t2[mask]) for t2, mask in zip(labels, brain, strict=True)] == pytest.approx(
        [0.06, 0.11] * 2, rel=2e-3
    )

    model = Mapper(MappingSpec(MAPPING_NETWORKS["compact"], data.protocol, "echoes"))
    pretraining, _ = MappingTask(MappingSettings(pretrain=True), data).phases(model, Share(seed=0, batch=2))
    logs, weight, _ = pretraining.batches(0, np.random.default_rng(0))
    held_out = [template.validation for template in data.templates]
    trained_on = [0.06, 0.11][held_out.index(False)]
    assert sorted(held_out) == [False, True]
    assert logs[weight == 1].median().item() == pytest.approx(to_logs(torch.tensor(trained_on)).item(), abs=0.01)


def test_templates_from_sidecars_and_from_maps(tmp_path):
    root, inside = locate(tmp_path), (head(1).m0 > 0).astype(np.float32)
    for label in "ab":
        for suffix, echo_time in (("PDw", 0.012), ("T2w", 0.09)):
            save(anat(root / "in", label, f"{suffix}.nii"), np.float32(inside * np.exp(-echo_time / 0.07)))
            if label == "a":
                anat(root / "in", label, f"{suffix}.json").write_json({"EchoTime": echo_time})
    save(anat(root / "in", "c", "T2map.nii"), inside * 70)
    assert "--echo-times-ms" in reasons(simulate(root, 1))["b"]
    assert not reasons(simulate(root, 1, echo_times_ms=[12, 90], overwrite=True))
    for label in "abc":
        maps = Arrays(root / f"out/simulated/templates/sub-{label}.zarr").read("maps")
        assert maps[:, 1][maps[:, 0] * maps[:, 4] > 0] == pytest.approx(0.07, rel=1e-3)


@pytest.mark.parametrize(("name", "label_shift"), [("se-moled", 5.95), ("gre-moled", 0)])
def test_labels_are_distorted_exactly_where_the_scan_cannot_be_undistorted(name, label_shift):
    still, shifted = (
        scan(np.random.default_rng(0), load_protocol(name), disc(), Nonidealities(**PERFECT | {"b0_hz": b0}))
        for b0 in (0, 100)
    )
    assert centre(to_image(shifted.kspace[0])) - centre(to_image(still.kspace[0])) == pytest.approx([0, 5.95], abs=0.5)
    assert centre(shifted.labels["m0"]) == pytest.approx([64, 64 + label_shift], abs=0.1)
    assert shifted.labels["t2star"][64, 64] == pytest.approx(1 / (1 / 0.08 + 5))


@pytest.mark.parametrize(("flip", "thickness", "dwell"), [(30, 4, 1), (3, 4, 1), (30, 2, 1), (30, 4, 0.25)])
def test_noise_follows_the_voxel_and_the_bandwidth_and_not_the_signal(flip, thickness, dwell):
    shipped = load_protocol("gre-moled")
    protocol = replace(
        shipped,
        slice_thickness=thickness / 1e3,
        pulses=tuple(replace(pulse, flip=np.radians(flip)) for pulse in shipped.pulses),
        trains=(replace(shipped.trains[0], dwell=dwell * 0.04 / 128**2),),
    )
    clean, noisy = (
        to_image(scan(np.random.default_rng(0), protocol, disc(), Nonidealities(**PERFECT | {"noise": n})).kspace)
        for n in (0, 0.02)
    )
    voxel = (220 / 128) ** 2 * thickness
    assert (noisy - clean).real.std() == pytest.approx(0.02 * 12 / voxel / np.sqrt(dwell), rel=0.03)


@pytest.mark.parametrize(("acceleration", "ghost_at"), [(1, 0), (2, 32)])
def test_ghosts_lie_at_a_half_or_a_quarter_of_the_field_of_view(acceleration, ghost_at):
    point = np.zeros((128, 128))
    point[96, 64] = 1
    image = np.abs(to_image(add_ghost(to_kspace(point), load_protocol("se-moled").trains[0], 0.7, acceleration)))
    assert image[96, ghost_at] == pytest.approx(np.sin(np.pi * 0.7 / 4) / np.sqrt(acceleration))


def test_the_real_scan_shows_the_secondary_echoes_that_the_model_predicts(data):
    magnitude, phase = (
        nib.load(data / f"gre-moled/sub-01/anat/sub-01_acq-moled_part-{part}_T2starw.nii.gz").get_fdata()[..., 0]
        for part in ("mag", "phase")
    )
    real = ndimage.gaussian_filter(np.abs(to_kspace(magnitude * np.exp(1j * phase))), 0.8)
    peaks = np.argwhere((real == ndimage.maximum_filter(real, 15)) & (real > 4 * np.median(real))) - 64
    strong = [echo for echo in echoes(load_protocol("gre-moled-sage")) if echo.amplitude > 0.05]
    assert len(strong) >= 6
    assert max(np.linalg.norm(peaks - echo.position, axis=1).min() for echo in strong) < 5
