"""The reconstruction as a method: its choice of network, its results, its training task and its tables."""

import numpy as np
import pytest
import torch

from infra.arrays import group_files
from infra.errors import InputError
from infra.storage import locate
from models.metrics import psnr
from models.networks.spec import RECON_NETWORKS, NetworkSpec
from models.recon.cascade import Cascade
from models.recon.consistency import Estimate, missing_band
from models.recon.sampling import Sampling
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.requests import FullExams
from tasks.anatomy.settings import PreprocessSettings
from tasks.cohort.discovery import discover
from tasks.methods.bundle import bundle_files, open_bundle
from tasks.methods.options import EvaluateSettings, InferSettings
from tasks.methods.recon.card import ReconCard
from tasks.methods.recon.inference import reconstruct_exam
from tasks.methods.recon.method import METHOD
from tasks.methods.recon.settings import ReconSettings
from tasks.methods.recon.training import ReconTask
from tasks.runner.items import Item, Selection
from tasks.trainer.checkpoint import to_safetensors
from tasks.trainer.stream import Share
from tests.cohorts import QUICK, add_subject, anat, head, images, save
from tests.models.test_recon import nested_labels

SETTINGS = PreprocessSettings(**QUICK, registration=False, denoise=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = locate(tmp_path_factory.mktemp("cohort"))
    add_subject(root, "1", 1)
    save(root / "derivatives/sub-1_lesions.nii.gz", np.uint8(head(1).brain & (head(1).t2 > 0.3)))
    return FullExams([Selection(discover(root.url), root)], SETTINGS)


@pytest.fixture(scope="module")
def stored_exam(data, tmp_path_factory):
    root, (description, arrays) = locate(tmp_path_factory.mktemp("work")), data.preparations()[0].job.carry_out()
    for path, content in group_files("exam.zarr", arrays, description.model_dump(mode="json")).items():
        (root / path).write(content)
    return root / "exam.zarr"


def zero_filled(image, ratio):
    planes = image.swapaxes(1, 2)
    return Sampling.at_ratio(planes.shape, ratio).zero_filled(planes).swapaxes(1, 2)


def untrained(folder, kind="cascade"):
    network = NetworkSpec(kind, (8, 8), depth=1)
    card = ReconCard(task="recon", network=network, slices=3, inputs="both", keeps_band=True, preprocess=SETTINGS)
    for path, content in bundle_files("model", card, to_safetensors(METHOD.build_model(card).state_dict())).items():
        locate(folder / path).write(content)
    return open_bundle(str(folder))


def planned(data, stored_exam, **settings):
    item = Item("", None, needs=data.preparations(), prepared=[stored_exam])
    return METHOD.plan_training(data, ReconSettings(**settings), item, None)


def test_the_cascade_is_trained_unless_the_settings_rule_it_out(data, stored_exam):
    assert planned(data, stored_exam)[0].network == RECON_NETWORKS["cascade"]
    for settings in ({"inputs": "t2"}, {"keep_band": False}, {"augment": False}):
        assert planned(data, stored_exam, **settings)[0].network == RECON_NETWORKS["compact"]
        with pytest.raises(InputError, match="the cascade needs"):
            planned(data, stored_exam, network="cascade", **settings)


def test_the_cascade_gives_an_uncertainty_image_in_the_scans_units_at_any_ratio(data, tmp_path):
    bundle, exams = untrained(tmp_path), data.selections[0].cohort.exams
    for ratio in (2, 12):
        (item,) = METHOD.find_scans(exams, bundle, InferSettings(retrospective=True, ratio=ratio))
        exam = PreparedExam.in_memory(*item.job.carry_out())
        results = METHOD.apply(bundle, item.job, [exam]).images
        assert list(results) == METHOD.result_endings(bundle.card) == ["desc-recon_T2w", "desc-uncertainty_T2w"]
        untrained_width = exam.image(0.05 * exam.read("gain") * exam.level("fast")).get_fdata()
        width, brain = results["desc-uncertainty_T2w"].image.get_fdata(), head(1).brain
        np.testing.assert_allclose(width[brain], untrained_width[brain], rtol=1e-3)
    with pytest.raises(InputError, match="1/2 to 1/12 of k-space as central lines, and not for a ratio of 16"):
        METHOD.find_scans(exams, bundle, InferSettings(retrospective=True, ratio=16))


def test_a_t1w_that_misleads_is_relied_on_less_with_a_doubt(data, stored_exam, tmp_path, monkeypatch):
    def copying(self, t1, fast, sampling):  # The T1w's detail has the opposite sign of the T2w's.
        return Estimate(fast + missing_band(t1, sampling), torch.ones_like(fast))

    monkeypatch.setattr(Cascade, "forward", copying)
    exam = PreparedExam.open(stored_exam)
    result = METHOD.apply(untrained(tmp_path), data.preparations()[0].job, [exam])
    image, fast = result.images["desc-recon_T2w"], exam.image(exam.read("fast") * exam.read("gain")).get_fdata()
    assert any("the T1w does not help" in doubt for doubt in result.judgement.doubts)
    assert image.metadata["Quality"]["t1_share"] < 0.1
    assert psnr(image.image.get_fdata(), fast, head(1).brain) > 35


def test_a_model_for_one_ratio_refuses_a_scan_of_another(data, tmp_path):
    bundle, at_four = untrained(tmp_path, "compact"), SETTINGS.model_copy(update={"ratio": 4})
    job = FullExams(data.selections, at_four).preparations()[0].job
    assert METHOD.result_endings(bundle.card) == ["desc-recon_T2w"]
    with pytest.raises(InputError, match="the model is for 1/8 of k-space"):
        METHOD.apply(bundle, job, [PreparedExam.in_memory(*job.carry_out())])


def test_validation_scores_every_exam_as_users_get_it(data, stored_exam, tmp_path, monkeypatch):
    bundle, exam, seen = untrained(tmp_path), PreparedExam.open(stored_exam), []
    result = METHOD.apply(bundle, data.preparations()[0].job, [exam]).images["desc-recon_T2w"].image.get_fdata()
    fast, brain = (
        exam.image(each).get_fdata() for each in (exam.read("fast") * exam.read("gain"), 1.0 * exam.read("mask"))
    )
    monkeypatch.setattr("tasks.methods.recon.training.exam_sample", lambda *_: seen.append(1))
    scores = ReconTask(ReconSettings(), SETTINGS, (), (stored_exam,) * 13).assess(bundle.load()).scores
    gain = psnr(result, images(1)[1], brain > 0) - psnr(fast, images(1)[1], brain > 0)
    assert len(seen) == 13 and scores["validation_gain_db"] == pytest.approx(gain, abs=1e-3)


def test_the_last_fifth_of_the_label_maps_is_for_validation(data, stored_exam, tmp_path):
    labels = nested_labels()
    labels[32:][np.isin(labels[32:], (2, 3))] += 39  # The right hemisphere's numbers.
    for number in range(5):
        save(locate(tmp_path / f"{number}.nii"), labels, np.eye(4))
    card, task = planned(data, stored_exam, label_maps=str(tmp_path), batch=2)
    assert (card.training.label_maps, [each.name for each in task.validation_label_maps]) == (4, ["4.nii"])
    (phase,) = task.phases(untrained(tmp_path / "model").load(), Share(0, 3))
    painted = phase.batches(0, np.random.default_rng(0))[1][:, 1] == 1  # The exam has voxels of 2.2 mm.
    assert painted.sum() == 1 and (phase.validation(0, np.random.default_rng(0))[1][:, 1] == 1).all()


@pytest.mark.parametrize("start", [0.1, 10.0])
def test_calibrated_intervals_cover_nine_tenths_of_the_brain(start, stored_exam, tmp_path):
    model, exam = untrained(tmp_path).load(), PreparedExam.open(stored_exam)
    model.calibration = torch.tensor(start)
    ReconTask(ReconSettings(), SETTINGS, (), (stored_exam,)).calibrate(model)
    result = reconstruct_exam(model, exam, True)
    covered = np.abs(result.image - exam.read("t2") * exam.read("gain")) <= result.half_width
    assert covered[exam.read("mask")].mean() == pytest.approx(0.9, abs=0.01)


def test_scores_give_the_coverage_and_every_lesion(data, stored_exam, tmp_path):
    bundle = untrained(tmp_path)
    (case,) = METHOD.test_cases(data, bundle, EvaluateSettings())
    rows = METHOD.score(bundle, case.job, [PreparedExam.open(stored_exam)]).rows
    tables = METHOD.tables([row | {"model": "m"} for row in rows])
    assert {row["region"] for row in tables["scores-recon.tsv"] if 0 < row.get("coverage", 0) < 1} == {
        "brain",
        "lesions",
    }
    marked_mm3 = np.sum(head(1).brain & (head(1).t2 > 0.3)) * 2.2 * 2.2 * 3.5
    assert sum(row["volume_mm3"] for row in tables["lesions-recon.tsv"]) == pytest.approx(marked_mm3)


def test_a_real_fast_scan_is_scored_against_the_full_one_in_its_own_units(tmp_path):
    root, bundle = locate(tmp_path / "in"), untrained(tmp_path)
    add_subject(root, "1", 1)
    noisy = images(1)[1] + np.random.default_rng(0).normal(0, 0.6 * images(1)[1].std(), images(1)[1].shape)
    save(anat(root, "1", "acq-fast_T2w.nii.gz"), 3 * zero_filled(noisy.astype(np.float32), 4))
    data = FullExams([Selection(discover(root.url), root)], PreprocessSettings())

    def baseline(data):
        (case,) = METHOD.test_cases(data, bundle, EvaluateSettings())
        rows = METHOD.score(bundle, case.job, [PreparedExam.in_memory(*case.job.preparation.carry_out())]).rows
        return next(row for row in rows if (row["region"], row["method"]) == ("brain", "zero-filled"))

    ideal = baseline(FullExams(data.selections, PreprocessSettings(ratio=4)))
    real = baseline(data)
    assert (ideal["fast_scan"], real["fast_scan"], real["ratio"]) == ("retrospective", "acquired", 4)
    assert ideal["psnr_db"] - 2 < real["psnr_db"] < ideal["psnr_db"] - 0.5


def test_a_lesion_that_vanishes_shows_in_the_table_of_its_size():
    common = {"model": "m", "ratio": 8, "network": "cascade", "inputs": "both", "region": "one lesion"}
    common["fast_scan"] = "acquired"
    rows = [
        common
        | {
            "subject": subject,
            "trained_on": subject == "seen",
            "volume_mm3": size,
            "kept": kept,
            "kept_zero_filled": 0.5,
        }
        for subject, size, kept in [("a", 49, 0.1), ("a", 60, 0.8), ("b", 100, 0.9), ("b", 5000, 1), ("seen", 50, 0.2)]
    ]
    tables = METHOD.tables(rows)
    columns = ("volume_mm3", "lesions", "median_kept", "least_kept", "vanished", "vanished_zero_filled")
    assert [tuple(row[name] for name in columns) for row in tables["table-lesions.tsv"]] == [
        ("30 to 100", 3, 0.8, 0.1, 1, 0),
        ("over 1000", 1, 1, 1, 0, 0),
    ]
    assert tables["lesions-recon.tsv"][0]["volume_mm3"] == 49
