"""The training stage, with the real methods."""

import pytest
import torch
from safetensors.torch import load as load_tensors

from infra.errors import InputError
from infra.tables import read_table
from models.training.trainer import Trainer
from tasks.runner.status import exit_code
from tasks.trainer import loop
from tests.cohorts import QUICK, add_subject, images, outcomes, run, save
from tests.study import retrain

pytestmark = pytest.mark.usefixtures("no_cluster")


@pytest.mark.parametrize("stop_at", [2, 5])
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


def test_fine_tuning_starts_from_the_bundle_and_keeps_its_network(study, root):
    start = study / "out/mapping"
    retrain(study, root, steps=1, learning_rate=1e-6, start_from=start.url, network="unet")
    assert torch.allclose(*(weights(each)["backbone.layers.last.weight"] for each in (root, start)), atol=1e-4)
    with pytest.raises(InputError, match="other results"):
        retrain(study, root / "other", start_from=(study / "out/recon").url)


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
    assert [(row["method"], row["samples"]) for row in maps] == [("network", "30"), ("echo-fit", "30")]


def test_means_hold_unseen_subjects_only_and_each_model_keeps_its_scores(study, root):
    """Subject 9 is the training subject under another name and uncompressed, with a second session."""
    for session, seed in (("a", 1), ("b", 3)):
        for suffix, voxels in zip(("T1w", "T2w"), images(seed), strict=True):
            save(root / f"in/sub-9/ses-{session}/anat/sub-9_ses-{session}_{suffix}.nii", voxels)
    add_subject(root / "in", "2", 2)
    trained = study / "out/recon/model"
    (root / "second/weights.safetensors").write((trained / "weights.safetensors").read())
    (root / "second/bundle.json").write_json((trained / "bundle.json").read_json() | {"normalisation": "another"})
    run(root / "out", cohort=(root / "in").url, evaluate={"model": trained.url})
    run(root / "out", cohort=(root / "in").url, evaluate={"model": (root / "second").url, "participant_label": "2"})
    scores = read_table(root / "out/evaluation/scores-recon.tsv")
    assert {(row["subject"], row["trained_on"]) for row in scores} == {("9", "True"), ("2", "False")}
    means = read_table(root / "out/evaluation/table-networks.tsv")
    assert {(row["model"].partition("@")[0], row["subjects"]) for row in means} == {("recon", "1"), ("second", "1")}
