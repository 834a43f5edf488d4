import numpy as np
import pytest

from infra.errors import InputError
from infra.storage import locate
from tasks.cohort import pairing
from tasks.cohort.check import check
from tasks.cohort.discovery import discover
from tests.cohorts import anat, save


def touch(root, *paths):
    for path in paths:
        (root / path).write(b"{}")


def only_exam(root, *endings):
    touch(root, *(f"sub-1/anat/sub-1_{ending}.nii.gz" for ending in endings))
    return discover(root.url).exams[0]


def test_only_raw_anatomy_is_found_and_sidecars_are_inherited(place):
    folder = "sub-007/ses-a/anat/"
    touch(place, f"{folder}sub-007_ses-a_run-01_T2w.nii", f"{folder}sub-007_ses-a_part-phase_T2w.nii.gz")
    touch(
        place,
        f"{folder}._sub-007_ses-a_T2w.nii",
        "derivatives/x/sub-2/anat/sub-2_T2w.nii",
        "sourcedata/sub-3/anat/sub-3_T2w.nii",
    )
    (place / "T2w.json").write_json({"EchoTime": 0.1, "Site": "A"})
    (place / "acq-other_T2w.json").write_json({"Site": "B"})
    (place / f"{folder}sub-007_ses-a_run-01_T2w.json").write_json({"EchoTime": 0.09})
    (exam,) = discover(place.url).exams
    (scan,) = pairing.anatomy(exam, "T2w")
    assert (exam.subject, exam.session, scan.metadata()) == ("007", "a", {"EchoTime": 0.09, "Site": "A"})


@pytest.mark.parametrize(
    ("t1s", "prefer", "chosen"),
    [
        (["run-1", "run-2"], [], "run-2"),
        (["ce-gad_run-2", "run-1"], [], "run-1"),
        (["acq-a", "acq-b"], ["acq-b"], "acq-b"),
    ],
)
def test_pairing_follows_its_rule(tmp_path, t1s, prefer, chosen):
    exam = only_exam(locate(tmp_path), "run-2_T2w", *(f"{entities}_T1w" for entities in t1s))
    assert pairing.pair(exam, pairing.anatomy(exam, "T2w")[0], prefer).t1.stem() == f"sub-1_{chosen}"


def test_an_ambiguous_pair_is_listed_and_not_guessed(tmp_path):
    exam = only_exam(locate(tmp_path), "T2w", "run-1_T1w", "run-2_T1w")
    with pytest.raises(InputError, match=r"run-1_T1w.*run-2_T1w"):
        pairing.pair(exam, pairing.anatomy(exam, "T2w")[0])


@pytest.mark.parametrize(
    "text",
    [
        "subject,T1w,T2w\n01,a b.nii,scans/b.nii\n",
        '\ufeffOur study;;\r\n\r\nParticipant ID; T1 ;t2w;Notes\r\nsub-01;"a b.nii"; scans\\b.nii ;"x;y"\r\n;;\r\n',
        "T2w\tsubject\tsession\tT1w\nscans/b.nii\t01\tn/a\ta b.nii",
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(place, text):
    (place / "list.csv").write(text.encode())
    (exam,) = discover((place / "list.csv").url).exams
    assert exam.name == "sub-01"
    assert {scan.suffix: scan.location for scan in exam.scans} == {
        "T1w": place / "a b.nii",
        "T2w": place / "scans/b.nii",
    }


def test_rows_that_collide_cost_that_subject_only(tmp_path):
    (tmp_path / "list.csv").write_text("subject,T2w\nP_1,a.nii\nP-1,b.nii\n../2,c.nii\n")
    assert {exam.subject: "rows 2 and 3" in exam.problem for exam in discover(str(tmp_path / "list.csv")).exams} == {
        "P1": True,
        "2": False,
    }


def test_dicom_gets_the_dcm2niix_route(place):
    (place / "patient/series/IM0001").write(bytes(128) + b"DICM" + bytes(20))
    with pytest.raises(InputError, match="dcm2niix"):
        discover(place.url)


def test_check_gives_uses_and_problems(place):
    volume = np.ones((16, 16, 16), np.float32)
    for label, endings in {
        "1": ("T1w", "T2w", "acq-fast_T2w"),
        "2": ("T2w",),
        "3": ("T1w", "acq-moled_part-mag_T2w"),
    }.items():
        for ending in endings:
            save(anat(place, label, f"{ending}.nii.gz"), volume)
    save(anat(place, "4", "T1w.nii"), volume)
    save(anat(place, "4", "T2w.nii"), np.stack([volume] * 2, -1))
    first, *others = check(discover(place.url))
    assert (first.uses, first.problems) == (["train", "retrospective", "recon", "templates"], [])
    assert [finding.uses for finding in others] == [["templates"], [], []]
    assert all(cause in each.problems[0] for each, cause in zip(others, ("no T1w", "complex", "4D"), strict=True))
