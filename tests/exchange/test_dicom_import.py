import gzip
import shutil
import subprocess
from pathlib import Path

import dcm2niix
import nibabel as nib
import numpy as np
import pytest

from infra.dicom.converter import convert
from infra.dicom.series import read_folder
from infra.errors import InputError
from infra.storage import locate
from tasks.demo.cohort import moled_exam
from tasks.importing.dicom_folder import import_dicom
from tasks.importing.settings import ImportSettings
from tasks.protocols.loading import load_protocol
from tests import dicom
from tests.cohorts import anat, load
from tests.dicom import noise, write_series


@pytest.fixture
def source(tmp_path):
    return locate(tmp_path / "dicom")


@pytest.fixture
def cohort(tmp_path):
    return locate(tmp_path / "cohort")


def imported(source, cohort, **settings):
    lines = []
    code = import_dicom(source, cohort, ImportSettings(**settings), lines.append)
    return code, "\n".join(lines)


def scans(cohort):
    return {path.rpartition("/")[2].removesuffix(".nii.gz") for path in cohort.files() if path.endswith(".nii.gz")}


def holds(cohort, ending, pixels):
    return np.array_equal(np.sort(load(anat(cohort, "a", f"{ending}.nii.gz")).get_fdata(), None), np.sort(pixels, None))


def test_timings_decide_what_a_series_is_and_not_its_description(source, cohort):
    write_series(source, 1, noise(1)[..., :1], **dicom.SPIN_ECHO_T1)
    write_series(source, 2, noise(2), SeriesDescription="AAHead_Scout", **dicom.MPRAGE)
    write_series(source, 3, noise(3), SeriesDescription="t2_tra", **dicom.FLAIR)
    write_series(source, 4, noise(4), SeriesDescription="t2 again", **dicom.SPIN_ECHO_T1)
    write_series(source, 5, noise(5), SeriesDescription="T1 flair", EchoNumbers=2, **dicom.T2)
    write_series(source, 5, noise(6), SeriesDescription="T1 flair", EchoNumbers=1, **dicom.T2 | {"EchoTime": 11})
    write_series(source, 6, noise(7), AcquisitionMatrix=[24, 0, 0, 3], **dicom.T2)
    write_series(source, 7, noise(8), SeriesDescription="t2_trace", DiffusionBValue=1000, **dicom.T2)
    write_series(source, 8, noise(9), ImageType=["DERIVED", "SECONDARY", "MPR"], **dicom.MPRAGE)
    for echo in (1, 2, 3):
        write_series(source, 9, noise(10 + echo), EchoNumbers=echo, **dicom.GRADIENT_ECHO | {"EchoTime": 5 * echo})
    write_series(source, 10, noise(14), **dicom.EPI)
    write_series(source, 11, noise(15) * 4.1, **dicom.EPI, **dicom.PHASE)
    code, said = imported(source, cohort, subject="a")
    expected = {"T1w": 4, "T2w": 5, "PDw": 6, "acq-fast_T2w": 7} | {f"echo-{n}_MEGRE": 10 + n for n in (1, 2, 3)}
    assert code == 0 and scans(cohort) == {f"sub-a_{ending}" for ending in expected}, said
    assert all(holds(cohort, ending, noise(seed)) for ending, seed in expected.items())
    assert 'series 3 "t2_tra": passed over: a FLAIR' in said and "series 10: passed over: echo-planar" in said
    assert anat(cohort, "a", "acq-fast_T2w.json").read_json()["AcquisitionMatrixPE"] == 3


def test_equal_candidates_are_listed_until_one_is_named_and_a_flair_cannot_be(source, cohort):
    write_series(source, 2, noise(2), SeriesDescription="first", **dicom.MPRAGE)
    write_series(source, 3, noise(3), SeriesDescription="repeat", **dicom.MPRAGE)
    write_series(source, 4, noise(4), ContrastBolusAgent="gadobutrol", **dicom.MPRAGE)
    write_series(source, 5, noise(5), **dicom.FLAIR)
    code, said = imported(source, cohort, subject="a", t2w=5)
    assert code == 2 and not scans(cohort) and "rule out" in said
    assert 'could be the T1w: series 2 "first"' in said and "--t1w 2" in said
    assert imported(source, cohort, subject="a", t1w="Repeat")[0] == 0 and holds(cohort, "T1w", noise(3))
    code, said = imported(source, cohort, subject="a", t1w=2)
    assert code == 2 and "already holds" in said and holds(cohort, "T1w", noise(3))
    assert imported(source, cohort, subject="a", t1w=2, overwrite=True)[0] == 0 and holds(cohort, "T1w", noise(2))
    with pytest.raises(InputError, match="no series has"):
        imported(source, cohort, subject="a", t1w=9)


@pytest.mark.parametrize("damage", ["middle", "first", "pixels", "header"])
def test_a_missing_slice_or_a_truncated_file_costs_that_series_only(source, cohort, damage):
    write_series(source, 2, noise(2), **dicom.MPRAGE)
    file = write_series(source, 3, noise(3), SeriesDescription="tse", **dicom.T2)[0 if damage == "first" else 2]
    content = file.read()
    file.delete() if damage in ("middle", "first") else file.write(content[: -100 if damage == "pixels" else 400])
    code, said = imported(source, cohort, subject="a")
    assert code == 1 and scans(cohort) == {"sub-a_T1w"} and 'series 3 "tse": FAILED' in said
    file.write(content)
    code, said = imported(source, cohort, subject="a")
    assert code == 0 and "1 already there, 1 imported" in said and holds(cohort, "T2w", noise(3))


def test_patients_keep_their_pseudonyms_and_nothing_of_them_reaches_the_cohort(place, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    other = {"PatientName": "Okafor^Ada", "PatientID": "Y31337", "PatientBirthDate": "19700506"}
    source, cohort = place / "dicom", place / "cohort"
    write_series(source / "Müller", 2, noise(1), study=2, SeriesDescription="t1 müller X77015", **dicom.MPRAGE)
    said = imported(source, cohort)[1]
    write_series(source / "Okafor", 2, noise(2), study=1, **dicom.MPRAGE, **other)
    write_series(source / "Müller", 2, noise(3), study=1, **dicom.MPRAGE)
    with pytest.raises(InputError, match="2 patients"):
        imported(source, cohort, subject="a")
    said += imported(source, cohort)[1]
    assert scans(cohort) == {"sub-0001_ses-1_T1w", "sub-0001_ses-2_T1w", "sub-0002_ses-1_T1w"}
    assert load(cohort / "sub-0001/ses-1/anat/sub-0001_ses-1_T1w.nii.gz").get_fdata().sum() == noise(1).sum()

    contents = [(gzip.decompress if path.endswith(".gz") else bytes)((cohort / path).read()) for path in cohort.files()]
    everything = b"".join([said.encode(), *contents]).lower()
    assert not [
        word for word in (b"ller", b"rgen", b"okafor", b"x77015", b"y31337", b"1951020", b"a4242") if word in everything
    ]
    (table,) = tmp_path.glob("*pseudonyms.tsv")
    assert "sub-0002\tY31337\tOKAFOR^ADA" in table.read_text() and table.stat().st_mode & 0o077 == 0
    table.unlink()
    with pytest.raises(InputError, match="--pseudonyms"):
        imported(source, cohort)
    with pytest.raises(InputError, match="outside the cohort"):
        imported(source, cohort, pseudonyms=(cohort / "who.tsv").url)


def test_a_moled_scan_is_known_by_its_echoes_and_its_phase_becomes_radians(source, cohort):
    image = moled_exam(3, load_protocol("se-moled"), 1)[0]
    magnitude = np.abs(image) * 4000 / np.abs(image).max()
    write_series(source, 7, magnitude.round(), mm=(1.71875, 1.71875, 4), SeriesDescription="wip", **dicom.EPI)
    write_series(source, 8, dicom.phase_pixels(np.angle(image)), mm=(1.71875, 1.71875, 4), **dicom.EPI, **dicom.PHASE)
    code, said = imported(source, cohort, subject="a")
    assert code == 0 and "series 8: the phase of series 7" in said and "--protocol" in said
    phase = load(anat(cohort, "a", "acq-moled_part-phase_T2w.nii.gz")).get_fdata()[:, ::-1]  # NIfTI's rows run upwards.
    assert np.abs(np.exp(1j * phase) - np.exp(1j * np.angle(image))).max() < 2e-3
    sidecar = anat(cohort, "a", "acq-moled_part-mag_T2w.json")
    assert "MOLEDProtocol" not in sidecar.read_json()
    assert imported(source, cohort, subject="a", protocol="se-moled")[0] == 0
    assert sidecar.read_json()["MOLEDProtocol"] == "se-moled"


def test_a_dry_run_writes_nothing_and_a_users_scan_is_never_replaced(source, cohort, tmp_path):
    write_series(source, 2, noise(2), **dicom.MPRAGE)
    assert "1 to import" in imported(source, cohort, dry_run=True)[1] and len(list(tmp_path.iterdir())) == 1
    anat(cohort, "a", "T1w.nii").write(b"mine")
    code, said = imported(source, cohort, subject="a", overwrite=True)
    assert code == 2 and "in the way" in said and not scans(cohort)


@pytest.mark.parametrize("maker", ["philips", "siemens-classic", "siemens-enhanced"])
def test_real_t1w_scans_keep_the_converters_voxels_however_their_files_lie(data, tmp_path, cohort, maker):
    files = sorted((data / "dicom" / maker).iterdir())
    for number, index in enumerate(np.random.default_rng(0).permutation(len(files))):
        (folder := Path(tmp_path, "dicom", *"abcdefg"[: number % 8])).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files[index], folder / f"IM{number}")
    shutil.copyfile(files[0], tmp_path / "dicom/copy")
    code, said = imported(locate(tmp_path / "dicom"), cohort, subject="a")
    assert code == 0 and scans(cohort) == {"sub-a_T1w"}, said
    assert ("passed over: a field map" in said) == (maker != "siemens-classic")
    subprocess.run(
        [dcm2niix.bin, "-g", "i", "-f", "%s", "-o", tmp_path, files[0].parent], capture_output=True, check=True
    )
    expected = nib.load(
        tmp_path / {"philips": "1301.nii", "siemens-classic": "3.nii", "siemens-enhanced": "5.nii"}[maker]
    )
    found = load(anat(cohort, "a", "T1w.nii.gz"))
    assert np.array_equal(found.dataobj, expected.dataobj) and np.array_equal(found.affine, expected.affine)


def test_real_phase_images_span_one_turn_and_a_lost_last_slice_is_noticed(data, tmp_path):
    for name in ("philips/0384.dcm", "siemens-enhanced/0004.dcm"):
        shutil.copyfile(data / "dicom" / name, tmp_path / name.replace("/", "-"))
    shutil.copytree(data / "dicom/siemens-classic", tmp_path / "classic", ignore=lambda *_: ["0034.dcm"])
    philips, shortened, siemens = read_folder(locate(tmp_path)).series
    assert [len(philips.echoes(part)) for part in ("mag", "phase")] == [2, 2]
    for series, unit in ((philips, 1), (siemens, np.pi / 4096)):
        for phase in convert(series, series.echoes("phase")):
            assert phase.radians() == pytest.approx(phase.values * unit, abs=1e-3) and np.ptp(phase.radians()) > 6.2
    with pytest.raises(InputError, match="a slice is missing"):
        shortened.require_whole()
