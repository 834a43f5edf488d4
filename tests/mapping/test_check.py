"""Every map is checked against its scan, and a bundle says what else it gives."""

import hashlib
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import save

from infra.errors import InputError
from infra.storage import locate
from models.kspace import to_image, to_kspace
from models.mapping.echo_model import fit_echo_model
from models.mapping.features import aligned_features
from models.mapping.network import MappingLoss
from models.mapping.orientation import check_echoes
from tasks.importing.matlab import read_matlab
from tasks.importing.settings import ImportSettings
from tasks.methods.bundle import Bundle
from tasks.methods.mapping.method import METHOD
from tasks.methods.mapping.settings import MappingSettings
from tasks.protocols.loading import load_protocol
from tests.mapping.scans import SAGE, mapped, sample, values_of, voxels
from tests.mapping.test_unseen import heads, set_of

THREE = "sage-moled"
UNEVEN_FIELD = {"b0_hz": (-80, 80), "b0_texture_hz": 2, "steep_b0_share": 1, "steep_b0_hz": 40}


def quality(result):
    return next(iter(result.images.values())).metadata["Quality"]


def test_a_gradient_echo_scan_fails_as_spin_echo_and_its_protocol_is_named(tmp_path):
    images = voxels(sample(SAGE, **UNEVEN_FIELD).kspace)
    assert quality(mapped(tmp_path, images))["misfit"] < 0.15
    with pytest.raises(InputError, match=rf"se-moled cannot explain.*{SAGE}"):
        mapped(tmp_path, images, "se-moled")


def test_a_spin_echo_scan_is_doubted_as_gradient_echo(tmp_path):
    doubts = mapped(tmp_path, voxels(sample("se-moled", **UNEVEN_FIELD).kspace)).judgement.doubts
    assert any("may be a spin-echo scan" in doubt for doubt in doubts)


def test_the_real_scans_pass_as_what_they_are_and_only_so(data, tmp_path):
    stem = data / "gre-moled/sub-01/anat/sub-01_acq-moled_part"
    parts = {part: nib.load(f"{stem}-{part}_T2starw.nii.gz").get_fdata(dtype="f4") for part in ("mag", "phase")}
    with pytest.raises(InputError, match=rf"se-moled cannot explain.*{SAGE}"):
        mapped(tmp_path, parts, "se-moled")
    content, settings = (
        (data / "moled-files/multicoil_data_MOLED.mat").read_bytes(),
        {"protocol": "se-moled", "subject": "1"},
    )
    moving = read_matlab(content, load_protocol("se-moled"), ImportSettings(**settings)).astype(np.complex64)
    assert quality(mapped(tmp_path, voxels(to_kspace(moving[0])), "se-moled"))["misfit"] < 0.15


def test_the_misfit_rises_with_a_wrong_map_or_a_wrong_echo():
    scan, protocol = sample(), load_protocol(SAGE)

    def misfit(factor=1.0, kspace=scan.kspace):
        maps = {"t2star": factor * torch.from_numpy(scan.labels["t2star"]).float()}
        return fit_echo_model(torch.from_numpy(kspace), protocol, maps, torch.from_numpy(scan.labels["brain"])).misfit

    weakened = scan.kspace.copy()
    weakened[..., 32:64] *= 0.3
    assert misfit() < 0.1 and misfit(0.5) > 0.25 and misfit(kspace=weakened) > 0.25


def test_the_valid_mask_marks_the_values_within_the_cards_range(tmp_path):
    result = mapped(tmp_path, voxels(sample().kspace))
    times, valid = values_of(result), values_of(result, "desc-valid_mask")
    assert np.array_equal(valid > 0, (times >= 0.015) & (times <= 0.3)) and (times > 0).sum() > valid.sum() > 3000


def test_aligned_features_ignore_scale_and_phase_and_overlay_opposite_blips():
    """The trains share their shifts here, since weak echoes under the main ones would shade each train differently."""
    scan, protocol = sample(THREE, noise=0.001, b0_hz=(40, 80), train_shift_error=0, scalp=0), load_protocol(THREE)
    kspace, brain = torch.from_numpy(scan.kspace)[None], scan.labels["brain"]
    channels = aligned_features(kspace, protocol)
    assert (aligned_features(kspace * (300 + 400j), protocol) - channels).abs().numpy()[..., brain].mean() < 0.01
    echoes = (channels[0, :1] + channels[0, 1:13] / 2).exp().numpy()
    centres = [(each**2).sum(0) @ np.arange(128) / (each**2).sum() for each in echoes[[7, 8]]]
    assert abs(centres[0] - centres[1]) < 1  # Unaligned, they lie five voxels apart.


def test_a_new_three_train_bundle_refines_masks_and_gives_its_fields(tmp_path):
    """Its network is untrained: it starts from flat maps, and marks the left half of the image as no brain."""
    data = replace(set_of(heads(2)), protocol=load_protocol(THREE))
    card = METHOD.plan_training(data, MappingSettings(refinement_steps=20), None, None)[0]
    weights = save({name: each.contiguous() for name, each in METHOD.build_model(card).state_dict().items()})
    bundle, scan = Bundle(locate("/model"), card, hashlib.sha256(weights).hexdigest(), weights), sample(THREE)
    outside = torch.zeros(1, 5, 128, 128)
    outside[:, 4, :40] = -9
    with bundle.model() as model:
        model.backbone.register_forward_hook(lambda _, __, outputs: outputs + outside)
    result = mapped(tmp_path, voxels(scan.kspace), bundle)
    assert list(result.images) == METHOD.result_endings(card)
    t2, b0, m0 = (values_of(result, f"desc-recon_{suffix}") for suffix in ("T2map", "fieldmap", "M0map"))
    brain = scan.labels["brain"] & (np.arange(128) >= 40)[:, None]
    assert not t2[:40].any() and not m0[:40].any() and (t2[brain] > 0).all()
    assert np.corrcoef(np.log(t2[brain]), np.log(scan.labels["t2"][brain]))[0, 1] > 0.7
    assert np.median(np.abs(b0 - scan.labels["b0"])[brain]) < 6


def test_the_loss_teaches_the_network_where_the_brain_is():
    model = METHOD.build_model(METHOD.plan_training(set_of(heads(2)), MappingSettings(), None, None)[0])
    scan, bias = torch.from_numpy(sample().kspace)[None], model.backbone.layers.last.bias

    def pull(weight):
        loss = MappingLoss(model)(
            scan, np.zeros((1, 2), int), torch.zeros(1, 1, 32, 32), torch.full((1, 1, 32, 32), weight)
        )
        return -torch.autograd.grad(loss, bias)[0][-4:].sum()

    assert pull(1.0) > 0 and pull(0.4) > 0 and pull(0.1) < 0


@pytest.mark.parametrize("name", ["mqmoled", THREE])
def test_a_conjugation_of_several_trains_is_found(name):
    images, protocol = to_image(sample(name).kspace)[None], load_protocol(name)
    assert [check_echoes(each, protocol)[0].conjugated for each in (images, images.conj())] == [False, True]
