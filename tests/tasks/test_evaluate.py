import numpy as np
import pytest

from infra.storage import locate
from infra.tables import read_table
from models.metrics import image_scores, psnr
from tasks.runner.status import exit_code
from tests.cohorts import QUICK, add_subject, anat, fast_image, head, images, outcomes, remove, run, save

pytestmark = pytest.mark.usefixtures("no_cluster")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    root = locate(tmp_path_factory.mktemp("cohort"))
    for seed in (1, 2, 3):
        add_subject(root, str(seed), seed)
    save(root / "derivatives/raters/sub-1_lesions.nii.gz", np.uint8(head(1).brain & (head(1).t2 > 0.3)))
    return root


def test_a_cross_validation_writes_the_papers_tables_and_resumes(cohort, tmp_path):
    section = {"cross_validate": True, "compare_inputs": "t2", "compare_ratios": 4, "folds": 2, "preprocess": QUICK}
    section["recon"] = {"steps": 2, "batch": 1, "validation_subjects": 0}
    rows = run(out := locate(tmp_path), cohort=cohort.url, evaluate=section)
    assert exit_code(rows) == 0 and len(outcomes(rows, "cross-validate")) == 6

    def variants(name):
        table = read_table(out / f"evaluation/table-{name}.tsv")
        return [(row["network"], row["inputs"], row["ratio"]) for row in table if row["region"] == "brain"]

    assert variants("inputs") == [("zero-filled", "t2", "8"), ("compact", "both", "8"), ("compact", "t2", "8")]
    assert [(name, ratio) for name, _, ratio in variants("networks")] == [
        (name, ratio) for ratio in "48" for name in ("zero-filled", "compact")
    ]
    scores = read_table(out / "evaluation/scores-recon.tsv")
    assert {row["trained_on"] for row in scores} == {"False"} and {row["subject"] for row in scores} == set("123")
    assert {row["subject"] for row in scores if row["region"] == "lesions"} == {"1"}
    whole = next(
        r for r in scores if (r["subject"], r["ratio"], r["method"], r["region"]) == ("2", "8", "zero-filled", "whole")
    )
    assert float(whole["psnr_db"]) == pytest.approx(psnr(fast_image(2), images(2)[1], images(2)[1] > -1), abs=0.01)

    remove(out / "evaluation/folds/compact_t2_8x_1of2")
    again = outcomes(run(out, cohort=cohort.url, evaluate=section), "cross-validate")
    assert [name for name, status in again.items() if status == "done"] == ["compact_t2_8x_1of2"]


def test_validation_holds_out_whole_subjects(cohort, tmp_path):
    section = {"steps": 2, "batch": 1, "preprocess": QUICK, "validation_subjects": 1}
    run(out := locate(tmp_path), cohort=cohort.url, train={"recon": section})
    card = (out / "recon/model/bundle.json").read_json()
    assert (card["training"]["exams"], card["training"]["validation_exams"]) == (2, 1)
    assert abs(card["scores"]["validation_gain_db"]) < 1
    rows = run(out, cohort=cohort.url, train={"recon": section | {"validation_subjects": 3, "overwrite": True}})
    assert exit_code(rows) == 2 and "leaves none" in rows[-1].reason
    assert (out / "recon/model/bundle.json").read_json() == card


def test_a_box_model_takes_box_scans_and_refuses_lines(cohort, tmp_path):
    from models.recon.sampling import Sampling

    root, section = locate(tmp_path), {"steps": 1, "batch": 1, "preprocess": QUICK | {"box": True}}
    for label in ("box", "lines"):
        add_subject(root / "in", label, 2, fast=True)
    save(
        anat(root / "in", "box", "acq-fast_T2w.nii.gz"),
        Sampling.central((96, 80), 27, 33).zero_filled(images(2)[1].T).T,
    )
    rows = run(
        root / "out",
        cohort=cohort.url,
        train={"recon": section | {"participant_label": "1"}},
        infer={"cohort": (root / "in").url},
    )
    assert outcomes(rows, "infer") == {"sub-box_acq-fast": "done", "sub-lines_acq-fast": "failed"}


def test_folds_of_a_mapping_never_train_on_their_test_heads(tmp_path):
    simulate = {"protocol": "se-moled", "samples": 9, "heads": 3}
    rows = run(
        out := locate(tmp_path),
        simulate=simulate,
        evaluate={"cross_validate": True, "mapping": {"steps": 2, "batch": 1}},
    )
    assert exit_code(rows) == 0 and len(read_table(out / "evaluation/scores-mapping.tsv")) == 6
    for template in (out / "simulated/simulation.json").read_json()["templates"]:
        card = (out / f"evaluation/folds/{template['subject']}/model/bundle.json").read_json()
        assert card["training"]["template_keys"] and template["key"] not in card["training"]["template_keys"]


def test_scores_of_a_known_offset():
    truth, inside = np.full((2, 16, 16), 4.0), np.ones((2, 16, 16), bool)
    scores = image_scores(truth + 0.4, truth, {"brain": inside, "lesions": ~inside})
    assert scores.keys() == {"brain"}
    assert scores["brain"] == pytest.approx({"psnr_db": 20, "normalised_mae": 0.1, "ssim": 2.2001 / 2.2101})
