"""Mapping through `infer`."""

from itertools import product

import nibabel as nib
import numpy as np
import pytest

from models.kspace import fit_matrix, to_image, to_kspace
from models.metrics import map_errors
from tasks.demo.cohort import moled_exam
from tasks.protocols.loading import load_protocol
from tasks.runner.status import exit_code
from tests.cohorts import anat, load, reasons, save
from tests.study import PROTOCOL, infer

pytestmark = pytest.mark.usefixtures("no_cluster")


@pytest.fixture(scope="module")
def moled():
    return moled_exam(7, load_protocol(PROTOCOL), 2)


def add_moled(root, label, scans, affine, **sidecar):
    save(anat(root / "in", label, "acq-moled_T2starw.nii"), np.ascontiguousarray(scans), affine)
    anat(root / "in", label, "acq-moled_T2starw.json").write_json(sidecar or {"MOLEDProtocol": PROTOCOL})


def mapped(root, label):
    return load(anat(root / "out", label, "acq-moled_desc-recon_T2starmap.nii.gz")).get_fdata()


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
