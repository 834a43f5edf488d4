import gzip

import nibabel as nib
import numpy as np
import pytest

from infra.errors import InputError
from infra.nifti import Geometry, image_bytes, make_image, read_header, read_image
from infra.storage import locate
from infra.storage.memory import MemoryFile
from tasks.cohort.volumes import read_anatomy
from tests.cohorts import AFFINE, save

VOXELS = np.random.default_rng(0).random((20, 18, 16), np.float32)


def test_the_sform_wins_and_a_qform_alone_serves(tmp_path):
    image, other = nib.Nifti1Image(VOXELS, None), np.diag([1.0, 2, 3, 1])
    image.set_qform(other, 1)
    for code, expected in ((1, AFFINE), (0, other)):
        image.set_sform(AFFINE, code)
        save(locate(tmp_path / "a.nii"), image)
        assert read_header(locate(tmp_path / "a.nii")).affine == pytest.approx(expected)


def with_forms(sform, sform_code, qform, qform_code, unit="mm"):
    image = nib.Nifti1Image(VOXELS, None)
    image.header.set_qform(qform, qform_code)
    image.header.set_sform(sform, sform_code)
    image.header.set_xyzt_units(unit)
    return MemoryFile("a.nii", image.to_bytes())


def written(voxels, geometry):
    return nib.Nifti1Image.from_bytes(gzip.decompress(image_bytes(make_image(voxels, geometry))))


def test_shear_is_written_exactly_and_without_a_misleading_qform():
    sheared = AFFINE + np.eye(4, k=1) * 0.02
    result = written(VOXELS, Geometry(sheared.tolist()))
    assert result.affine == pytest.approx(sheared) and result.header["qform_code"] == 0
    assert np.array_equal(result.dataobj, VOXELS)


@pytest.mark.parametrize(("sform_code", "qform_code"), [(2, 1), (4, 0), (0, 1), (3, 2)])
@pytest.mark.parametrize(("unit", "scale"), [("mm", 1), ("meter", 1e-3)])
def test_a_result_keeps_both_spaces_of_its_source_on_another_grid(sform_code, qform_code, unit, scale):
    qform = np.diag([scale] * 3 + [1]) @ AFFINE
    sform = nib.affines.from_matvec(1.1 * nib.eulerangles.euler2mat(0.2), scale * np.array([3, -12, 20])) @ qform
    header, finer = read_header(with_forms(sform, sform_code, qform, qform_code, unit)), np.diag([1, 0.5, 1, 1])
    result = written(VOXELS, header.geometry.with_affine(header.affine @ finer)).header
    assert (result["sform_code"], result["qform_code"], result.get_xyzt_units()[0]) == (sform_code, qform_code, unit)
    assert not sform_code or result.get_sform() == pytest.approx(sform @ finer, abs=1e-4 * scale)
    assert not qform_code or result.get_qform() == pytest.approx(qform @ finer, abs=1e-4 * scale)


@pytest.mark.parametrize("broken", [AFFINE / [2.2, 2.2, 3.5, 1], np.zeros((4, 4)), AFFINE * np.nan])
def test_a_broken_sform_gives_way_to_the_qform_or_is_refused(broken):
    header = read_header(with_forms(broken, 1, AFFINE, 1))
    assert header.affine == pytest.approx(AFFINE) and header.sform_ignored
    with pytest.raises(InputError, match=r"sform.*no qform"):
        read_header(with_forms(broken, 1, AFFINE, 0))


def test_an_sform_of_one_millimetre_stands_against_sizes_that_no_head_has():
    assert read_header(with_forms(np.eye(4), 2, np.diag([1, 1, 30, 1]), 1)).affine == pytest.approx(np.eye(4))


@pytest.mark.parametrize(
    ("target", "cause"), [("../.git/annex/objects/aa/MD5E-s1--0.nii", "datalad get"), ("gone/a.nii", "a link to")]
)
def test_a_link_without_content_says_how_to_get_it(tmp_path, target, cause):
    (tmp_path / "a.nii").symlink_to(target)
    with pytest.raises(InputError, match=cause):
        read_image(locate(tmp_path / "a.nii"))


def claiming(dimensions):
    header = nib.Nifti1Image(VOXELS, AFFINE).header
    header["dim"][1:4] = dimensions
    return header.binaryblock + bytes(100)


WHOLE = gzip.compress(nib.Nifti1Image(VOXELS, AFFINE).to_bytes())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (WHOLE[:-5000], "truncated"),
        (WHOLE[:9000] + b"\0\1\2\3" + WHOLE[9004:], "damaged"),
        (gzip.decompress(WHOLE)[:-10], "truncated"),
        (b"", "not a NIfTI"),
        (b"/annex/objects/MD5E-s1000--00.nii.gz\n", "datalad get"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (claiming([30000] * 3), "past the limit"),
        (claiming([20, 0, 16]), "no voxels"),
        (nib.Nifti1Image(np.stack([VOXELS] * 2, -1), AFFINE).to_bytes(), "4D"),
        (nib.Nifti1Image(VOXELS * np.nan, AFFINE).to_bytes(), "empty"),
        (nib.Nifti1Image(VOXELS, None).to_bytes(), "no orientation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_by_name_and_cause(tmp_path, content, cause):
    (tmp_path / "bad.nii.gz").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.nii\.gz: .*{cause}"):
        read_anatomy(locate(tmp_path / "bad.nii.gz"))


def test_awkward_files_are_read_as_nibabel_reads_them_or_refused(data):
    refused = {}
    for path in sorted((data / "awkward").glob("*/*.nii*")):
        (voxels, header), theirs = read_image(locate(path)), nib.load(path)
        assert np.allclose(voxels.squeeze(), np.nan_to_num(np.asarray(theirs.dataobj)).squeeze(), rtol=1e-6)
        assert header.affine == pytest.approx(theirs.affine)
        try:
            read_anatomy(locate(path))
        except InputError as error:
            refused[path.name] = str(error)
    four_d = (
        "cor_asc_35sl_16.nii",
        "sag_asc_35sl_22.nii",
        "example4d.nii.gz",
        "example_nifti2.nii.gz",
        "functional.nii",
    )
    causes = dict.fromkeys(four_d, "4D") | {"complex32.nii": "too small", "minimal.nii": "no orientation"}
    assert refused.keys() == causes.keys() and all(cause in refused[name] for name, cause in causes.items())
