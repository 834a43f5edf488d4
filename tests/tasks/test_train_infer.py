from itertools import product

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load as load_tensors
from scipy import signal
from tensorboardX.proto.event_pb2 import Event

from infra.errors import InputError
from infra.storage import locate
from infra.tables import read_table
from models.kspace import fit_matrix, to_image, to_kspace
from models.metrics import map_errors, psnr
from models.recon.sampling import under_sampled
from models.training.trainer import Trainer
from tasks.clean import unused
from tasks.demo.cohort import moled_exam
from tasks.protocols.loading import load_protocol
from tasks.status import exit_code
from tasks.trainer import loop
from tests.cohorts import AFFINE, QUICK, add_subject, anat, fast_image, head, images, load, outcomes, reasons, run, save

pytestmark = pytest.mark.usefixtures("no_cluster")
PROTOCOL = "gre-moled-sage"
RECON = "acq-fast_desc-recon_T2w.nii.gz"


@pytest.fixture(scope="module")
def study(tmp_path_factory, no_cluster):
    root = locate(tmp_path_factory.mktemp("study"))
    add_subject(root / "in", "1", 1)
    train = {"recon": {"steps": 100, "preprocess": QUICK}, "mapping": {"steps": 60, "batch": 4}}
    simulate = {"protocol": PROTOCOL, "samples": 30, "heads": 3}
    assert exit_code(run(root / "out", cohort=(root / "in").url, simulate=simulate, train=train, evaluate={})) == 0
    return root


@pytest.fixture(scope="module")
def moled():
    return moled_exam(7, load_protocol(PROTOCOL), 2)


@pytest.fixture
def root(tmp_path):
    return locate(tmp_path)


def infer(root, model, **changes):
    return run(root / "out", cohort=(root / "in").url, infer={"model": model.url, **changes})


def retrain(study, out, steps=6, **changes):
    section = {
        "steps": steps,
        "batch": 2,
        "data": (study / "out/simulated").url,
        "out": out.url,
        "pretrain_share": 0.5,
        "pretrain": True,
    }
    return run(out, train={"mapping": section | changes})


def add_moled(root, label, scans, affine, **sidecar):
    save(anat(root / "in", label, "acq-moled_T2starw.nii"), np.ascontiguousarray(scans), affine)
    anat(root / "in", label, "acq-moled_T2starw.json").write_json(sidecar or {"MOLEDProtocol": PROTOCOL})


def mapped(root, label):
    return load(anat(root / "out", label, "acq-moled_desc-recon_T2starmap.nii.gz")).get_fdata()


@pytest.mark.parametrize("stop_at", [2, 3, 5])
def test_an_interrupted_training_resumes_to_the_same_weights(study, root, monkeypatch, stop_at):
    retrain(study, root / "whole")
    taken, step = [], Trainer.step

    def counted(*arguments):
        taken.append(1)
        if len(taken) == stop_at + 1:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Trainer, "step", counted)
    with pytest.raises(KeyboardInterrupt):
        retrain(study, root / "broken")
    assert not (root / "broken/model").files()
    retrain(study, root / "broken")
    whole, resumed = (load_tensors((root / f"{name}/model/weights.safetensors").read()) for name in ("whole", "broken"))
    assert len(taken) == 7 and all(torch.allclose(whole[name], resumed[name], atol=1e-5) for name in whole)


def test_a_trained_model_is_reused_and_not_replaced_unasked(study, root):
    retrain(study, root, steps=2)
    assert outcomes(retrain(study, root, steps=2), "train-mapping") == {"model": "reused"}
    with pytest.raises(InputError, match="--overwrite"):
        retrain(study, root, steps=3)
    assert outcomes(retrain(study, root, steps=3, overwrite=True), "train-mapping") == {"model": "done"}


def weights(out):
    return load_tensors((out / "model/weights.safetensors").read())


def test_batches_made_ahead_in_other_processes_are_the_same(study, root, monkeypatch):
    retrain(study, root / "here", pretrain=False)
    monkeypatch.setattr(loop, "_loaders", lambda *_: 1)
    retrain(study, root / "ahead", pretrain=False)
    assert torch.equal(*(weights(root / name)["backbone.layers.last.weight"] for name in ("here", "ahead")))


def test_fine_tuning_starts_from_the_bundle_and_keeps_its_network(study, root):
    start = study / "out/mapping"
    retrain(study, root, steps=1, learning_rate=1e-6, start_from=start.url, network="unet")
    assert torch.allclose(*(weights(each)["backbone.layers.last.weight"] for each in (root, start)), atol=1e-4)
    with pytest.raises(InputError, match="other results"):
        retrain(study, root / "other", start_from=(study / "out/recon").url)


def test_the_best_checkpoint_is_kept_and_the_curves_reach_tensorboard(study, root, monkeypatch):
    step, taken = Trainer.step, []

    def spoiling(trainer, *arguments):
        taken.append(step(trainer, *arguments))
        if len(taken) == 8:
            trainer.objective.model.backbone.layers.last.bias.data += 3
        return taken[-1]

    monkeypatch.setattr(Trainer, "step", spoiling)
    retrain(study, root, steps=10, pretrain=False)
    assert (root / "model/bundle.json").read_json()["training"]["kept_step"] < 8
    assert weights(root)["backbone.layers.last.bias"].max() < 1
    records, events = (root / "tensorboard/events.out.tfevents.quickmri").read(), []
    while records:  # Each is a length, its checksum, an event, and its checksum.
        length = int.from_bytes(records[:8], "little")
        events.append(Event.FromString(records[12 : 12 + length]))
        records = records[16 + length :]
    losses = [value.simple_value for event in events for value in event.summary.value if value.tag == "mapping/loss"]
    assert losses == pytest.approx(taken)


def test_the_papers_own_settings_train_and_need_a_full_t2(study, root):
    paper = {
        "network": "dense-unet-small",
        "preset": "paper",
    }
    section = paper | {"epochs": 0.05, "batch": 1, "preprocess": QUICK | {"recipe": "paper"}}
    assert exit_code(run(root, cohort=(study / "in").url, train={"recon": section})) == 0
    card = (root / "recon/model/bundle.json").read_json()
    assert (card["keeps_band"], card["training"]["settings"]["learning_rate"], card["training"]["steps"]) == (
        False,
        1e-4,
        2,
    )
    with pytest.raises(InputError, match="--retrospective"):
        run(root, cohort=(study / "in").url, infer={"model": (root / "recon/model").url})


def test_scores_stand_beside_their_baselines(study):
    recon = {
        row["method"]: row for row in read_table(study / "out/evaluation/scores-recon.tsv") if row["region"] == "brain"
    }
    assert (
        float(recon["network"]["psnr_db"]) > float(recon["zero-filled"]["psnr_db"])
        and recon["network"]["trained_on"] == "True"
    )
    maps = read_table(study / "out/evaluation/scores-mapping.tsv")
    assert [(row["method"], row["samples"]) for row in maps] == [("network", "10"), ("echo-fit", "10")]


def test_reconstruction_gains_on_a_new_subject_and_never_reads_its_full_t2(study, root):
    add_subject(root / "in", "2", 2, fast=True)
    anat(root / "in", "2", "T2w.nii.gz").write(b"not an image")
    assert exit_code(infer(root, study / "out/recon/model")) == 0
    result, truth, brain = load(anat(root / "out", "2", RECON)), images(2)[1], head(2).brain
    assert np.allclose(result.affine, AFFINE)
    assert psnr(result.get_fdata(), truth, brain) > psnr(fast_image(2), truth, brain) + 1
    assert {row.status for row in infer(root, study / "out/recon/model")} == {"reused"} and not unused(
        root / "out/work"
    )


def test_a_scan_on_its_own_coarse_grid_is_zero_filled_in_place(study, root):
    add_subject(root / "in", "2", 2, fast=True)
    save(
        anat(root / "in", "2", "acq-fast_T2w.nii.gz"),
        np.abs(signal.resample(images(2)[1], 12, axis=1)),
        AFFINE * [1, 8, 1, 1],
    )
    infer(root, study / "out/recon/model")
    result, truth, brain = load(anat(root / "out", "2", RECON)), images(2)[1], head(2).brain
    assert np.allclose(result.affine, AFFINE) and psnr(result.get_fdata(), truth, brain) > psnr(
        fast_image(2), truth, brain
    )


def test_scans_that_the_model_is_not_for_are_refused(study, root):
    for label, image in {
        "quarter": fast_image(2, 4),
        "full": images(2)[1],
        "box": under_sampled(images(2)[1].transpose(2, 0, 1), (27, 33)).transpose(1, 2, 0),
        "axis": fast_image(2),
        "lone": fast_image(2),
    }.items():
        save(anat(root / "in", label, "acq-fast_T2w.nii.gz"), image)
        if label != "lone":
            save(anat(root / "in", label, "T1w.nii.gz"), images(2)[0])
    anat(root / "in", "axis", "acq-fast_T2w.json").write_json(
        {"PhaseEncodingDirection": "i", "AcquisitionMatrixPE": 11}
    )
    rows = infer(root, study / "out/recon/model")
    causes = {
        "quarter": "23 of 96 lines",
        "full": "no single under-sampled axis",
        "box": "as central lines",
        "axis": "spectrum is wider",
        "lone": "no T1w",
    }
    assert exit_code(rows) == 2 and all(cause in reasons(rows)[label] for label, cause in causes.items())
    assert "lone" not in reasons(infer(root, study / "out/recon/model", allow_missing_t1=True))


def test_every_flip_transpose_and_conjugation_gives_the_map_of_its_input(study, root, moled):
    scans, labels, affine = moled
    cases = {}
    for flags in product((0, 1), repeat=4):

        def turn(values, flags=flags):
            values = np.flip(values, [axis for axis in (0, 1) if flags[axis]])
            return values.swapaxes(0, 1) if flags[2] else values

        cases[label := "".join(map(str, flags))] = turn
        add_moled(root, label, turn(scans.conj() if flags[3] else scans), affine)
    assert exit_code(infer(root, study / "out/mapping/model")) == 0
    for label, turn in cases.items():
        assert (
            map_errors(mapped(root, label).T, turn(labels["t2star"]).T, turn(labels["brain"]).T)["region_error"] < 0.15
        )


def test_the_forms_of_a_moled_file_give_one_map(study, root, moled):
    scans, labels, affine = moled
    add_moled(root, "complex", scans, affine)
    add_moled(root, "times", scans, affine, MOLEDEchoTimes=[0.009, 0.028, 0.045, 0.064])
    add_moled(root, "padded", to_image(fit_matrix(to_kspace(scans.T), (256, 256))).T, affine * [0.5, 0.5, 1, 1])
    forms = {
        "integers": {"mag": np.abs(scans), "phase": np.int16(np.angle(scans) * 4096 / np.pi)},
        "parts": {"real": scans.real, "imag": scans.imag},
    }
    for label, parts in forms.items():
        for part, values in parts.items():
            save(anat(root / "in", label, f"acq-moled_part-{part}_T2starw.nii"), nib.Nifti1Image(values, affine))
    assert exit_code(infer(root, study / "out/mapping/model", protocol=PROTOCOL)) == 0
    brain = labels["brain"]
    for other in (*(mapped(root, label) for label in ("times", *forms)), mapped(root, "padded")[::2, ::2]):
        assert np.abs(other[brain] / mapped(root, "complex")[brain] - 1).mean() < 0.005


def test_scans_that_would_give_a_wrong_map_are_refused(study, root, moled):
    scans, labels, affine = moled
    add_moled(root, "magnitude", np.abs(scans), affine)
    add_moled(root, "anatomy", labels["t2"] * np.exp(0.3j), affine)
    add_moled(root, "other", scans, affine, MOLEDProtocol="gre-moled")
    add_moled(root, "unstated", scans, affine, EchoTime=0.03)
    add_moled(root, "shots", np.stack([scans] * 3, -1), affine)
    causes = {
        "magnitude": "magnitude only",
        "anatomy": "does not show",
        "other": "'gre-moled'",
        "unstated": "--protocol",
        "shots": "runs",
    }
    found = reasons(infer(root, study / "out/mapping/model"))
    assert all(cause in found[label] for label, cause in causes.items())
    assert not any(path.startswith("sub-") for path in (root / "out").files())


def test_two_models_are_never_mixed_in_one_out(study, root, moled):
    for label in "12":
        add_moled(root, label, moled[0], moled[2])
    infer(root, study / "out/mapping/model")
    retrain(study, root / "second", steps=2)
    with pytest.raises(InputError, match="another model"):
        infer(root, root / "second/model")
    assert (root / "out/sub-2").files()
    infer(root, root / "second/model", overwrite=True, participant_label="1")
    assert (root / "out/sub-1").files() and not (root / "out/sub-2").files()
