import gzip

import nibabel as nib
import numpy as np
import pytest

from infra.errors import InputError
from infra.nifti import read_header, read_image, write_image
from infra.storage import locate
from tasks.cohort.volumes import read_anatomy
from tests.cohorts import AFFINE, load, save

VOXELS = np.random.default_rng(0).random((20, 18, 16), np.float32)


def test_the_sform_wins_and_a_qform_alone_serves(tmp_path):
    image, other = nib.Nifti1Image(VOXELS, None), np.diag([1.0, 2, 3, 1])
    image.set_qform(other, 1)
    for code, expected in ((1, AFFINE), (0, other)):
        image.set_sform(AFFINE, code)
        save(locate(tmp_path / "a.nii"), image)
        assert read_header(locate(tmp_path / "a.nii")).affine == pytest.approx(expected)


def test_shear_is_written_exactly_and_without_a_misleading_qform(tmp_path):
    sheared = AFFINE + np.eye(4, k=1) * 0.02
    write_image(locate(tmp_path / "a.nii.gz"), VOXELS, sheared)
    written = load(locate(tmp_path / "a.nii.gz"))
    assert written.affine == pytest.approx(sheared) and written.header["qform_code"] == 0
    assert np.array_equal(written.dataobj, VOXELS)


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
