import os
import time

import numpy as np
import pytest

from infra.errors import InputError
from infra.storage import locate
from tasks.cohort import pairing
from tasks.cohort.check import check
from tasks.cohort.discovery import arriving, discover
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
        (["run-01", "run-02"], [], "run-02"),
        (["run-01", "run-02"], ["run-1"], "run-01"),
        (["echo-1", "echo-2", "rec-rms"], [], "rec-rms"),
        (["acq-me_echo-1", "acq-me_echo-2", "acq-me"], [], "acq-me"),
        (["echo-1", "echo-2", "rec-rms"], ["echo-1"], "echo-1"),
    ],
)
def test_pairing_follows_its_rule(tmp_path, t1s, prefer, chosen):
    exam = only_exam(locate(tmp_path), "run-2_T2w", *(f"{entities}_T1w" for entities in t1s))
    assert pairing.pair(exam, pairing.anatomy(exam, "T2w")[0], prefer).t1.stem() == f"sub-1_{chosen}"


def test_an_ambiguous_pair_is_listed_and_not_guessed(tmp_path):
    exam = only_exam(locate(tmp_path), "T2w", "run-1_T1w", "run-2_T1w")
    with pytest.raises(InputError, match=r"run-1_T1w.*run-2_T1w"):
        pairing.pair(exam, pairing.anatomy(exam, "T2w")[0])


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


def findings(root, *endings):
    for ending in endings:
        save(anat(root, "1", f"{ending}.nii.gz"), np.ones((16, 16, 16), np.float32))
    return check(discover(root.url))


@pytest.mark.parametrize("endings", [("PDw", "T2w"), ("echo-1_T2w", "echo-2_T2w"), ("T2map", "T2w")])
def test_a_cohort_of_templates_needs_no_t1w(tmp_path, endings):
    (finding,) = findings(locate(tmp_path), *endings)
    assert (finding.uses, finding.problems) == (["templates"], [])


def test_only_the_late_echo_of_a_dual_echo_scan_is_a_t2w(tmp_path):
    exam = only_exam(root := locate(tmp_path), "echo-1_T2w", "echo-2_T2w")
    assert [scan.stem() for scan in pairing.anatomy(exam, "T2w")] == ["sub-1_echo-2"]
    anat(root, "2", "T2w.json").write_json({"EchoTime": 0.008})
    for suffix in ("T1w", "T2w"):
        save(anat(root, "2", f"{suffix}.nii"), np.ones((16, 16, 16), np.float32))
    (finding,) = check(discover(root.url, ["2"]))
    assert not finding.uses and "proton-density echo" in finding.problems[0]


def test_scans_that_differ_in_any_entity_get_results_of_their_own(tmp_path):
    entities = ["", "echo-1_", "echo-2_", "run-1_", "rec-a_", "dir-AP_", "chunk-1_"]
    exam = only_exam(locate(tmp_path), *(f"acq-moled_{e}part-{p}_T2w" for e in entities for p in ("mag", "phase")))
    scans = pairing.by_stem(pairing.moled_scans(exam)).values()
    assert len({files[0].derivative("desc-recon_T2map") for files in scans}) == len(entities)


@pytest.mark.parametrize(
    "path",
    ["anat/sub-1_T2w_e2.nii.gz", "anat/sub-1_t2w.nii", "anat/sub-1_T2w.mgz", "sub-1_T2w.nii", "Anat/sub-1_T2w.nii"],
)
@pytest.mark.parametrize("others", [(), ("T1w",)])
def test_files_that_were_passed_over_are_named(tmp_path, path, others):
    touch(locate(tmp_path), f"sub-1/{path}")
    (finding,) = findings(locate(tmp_path), *others)
    assert f"passed over {path}" in finding.problems[0]


def test_other_bids_scans_draw_no_remark(tmp_path):
    (finding,) = findings(locate(tmp_path), "T1w", "T2w", "FLAIR", "echo-1_MEGRE", "T1map", "mod-T1w_defacemask")
    assert not finding.problems + finding.doubts


@pytest.mark.parametrize("comment", [b"caf\xe9", b"one\rtwo", b"\x00\x1b"])
def test_stray_bytes_in_a_sidecars_text_do_no_harm(tmp_path, comment):
    anat(root := locate(tmp_path), "1", "T2w.json").write(b'{"ImageComments": "%s", "EchoTime": 0.1}' % comment)
    assert only_exam(root, "T2w").scans[0].metadata()["EchoTime"] == 0.1


@pytest.mark.parametrize(("folder", "failed"), [("sub-1/ses-b", "b"), ("sub-1/ses-b/anat", "b"), ("sub-1", "")])
def test_a_folder_that_cannot_be_read_is_a_failed_exam(tmp_path, monkeypatch, folder, failed):
    touch(locate(tmp_path), *(f"sub-{s}/ses-{n}/anat/sub-{s}_ses-{n}_T2w.nii" for s in "12" for n in "ab"))
    scandir = os.scandir

    def denying(path):  # Permissions do not bind root, whom containers run tests as.
        if os.path.samefile(path, tmp_path / folder):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", denying)
    (exam,) = [exam for exam in discover(str(tmp_path)).exams if exam.problem]
    assert (exam.subject, exam.session) == ("1", failed) and f"{folder} cannot be read" in exam.problem


def test_a_link_to_a_missing_folder_fails_and_a_loop_of_links_ends(tmp_path):
    only_exam(locate(tmp_path), "T2w")
    (tmp_path / "sub-2").symlink_to("unmounted/sub-2")
    for name in ("sub-1/ses-a", "sub-1/ses-b", "derivatives"):
        (tmp_path / name).symlink_to(".")
    first, second = discover(str(tmp_path)).exams
    assert len(first.scans) == 1 and "sub-2 cannot be read" in second.problem


def test_only_a_file_from_about_now_is_still_arriving(tmp_path):
    for subject, minutes in {"old": -6, "new": -4, "skewed": 1, "future": 60 * 24}.items():
        touch(locate(tmp_path), path := f"sub-{subject}/anat/sub-{subject}_T2w.nii")
        os.utime(tmp_path / path, (time.time() + 60 * minutes,) * 2)
    assert arriving(discover(str(tmp_path)), minutes=5) == {"new", "skewed"}


def test_discovery_opens_no_file(tmp_path, monkeypatch):
    touch(root := locate(tmp_path), "T2w.json")
    monkeypatch.setattr(type(root), "read", lambda *_: pytest.fail("a file was read"))
    exam = only_exam(root, "T1w", "T2w")
    assert pairing.pair(exam, pairing.anatomy(exam, "T2w")[0]).t1.public_name == "sub-1/anat/sub-1_T1w.nii.gz"
