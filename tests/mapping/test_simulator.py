"""The three-train protocol, its import, and what the simulator adds for real scans."""

import nibabel as nib
import numpy as np
import pytest

from infra.errors import InputError
from infra.storage import locate
from models.kspace import fit_matrix, to_image
from models.mapping.orientation import check_echoes
from models.physics.echoes import main_echoes
from tasks.importing.charles import read_charles
from tasks.importing.settings import ImportSettings
from tasks.protocols.loading import load_protocol
from tasks.simulate.templates import Source, make_template
from tasks.synthesis.settings import stored_settings
from tests.mapping.scans import SAGE, sample

THREE = "sage-moled"
ALIKE = {"train_offset": 0, "train_shift_error": 0, "train_phase_rad": 0, "refocusing": 1, "noise": 0}


def test_the_three_trains_have_the_published_echo_times():
    times = [1e3 * echo.echo_time for echo in main_echoes(load_protocol(THREE))]
    assert times == pytest.approx([9, 27, 45, 63, 83, 83, 84, 85, 95, 113, 131, 149], abs=0.7)


def test_a_charles_file_gives_all_three_trains_and_a_wrong_choice_is_explained():
    kspace = sample(THREE).kspace
    padded = to_image(fit_matrix(kspace, (256, 256))).conj().T
    content = np.stack([padded.real, padded.imag], -1).astype("<f4").tobytes()

    def imported(protocol, **settings):
        return read_charles(
            content, load_protocol(protocol), ImportSettings(protocol=protocol, subject="1", **settings)
        )

    assert check_echoes(imported(THREE), load_protocol(THREE))[0].conjugated
    assert np.abs(imported(THREE)[0].conj() - to_image(kspace)).mean() < 0.1 * np.abs(to_image(kspace)).mean()
    with pytest.raises(InputError, match=r"4 echo train.*fits its size|does not show"):
        imported(SAGE, trains=4)


def test_the_real_files_second_train_is_refused_with_its_cause_and_its_protocol(data):
    content = (data / "moled-files/sub1_stat_02.Charles").read_bytes()
    with pytest.raises(InputError, match=r"too alike in energy.*give --protocol sage-moled"):
        read_charles(content, load_protocol(SAGE), ImportSettings(protocol=SAGE, subject="1", trains=2))


def test_later_trains_take_their_own_offset_and_refocusing_loss():
    plain, changed = (
        sample(THREE, **ALIKE).kspace,
        sample(THREE, **ALIKE | {"train_offset": 2, "refocusing": 0.5}).kspace,
    )
    expected = np.stack([plain[0], *(0.5 * np.roll(plain[1:], (2, 2), (1, 2)))])
    inner = np.s_[:, 4:-4, 4:-4]
    errors = np.linalg.norm((np.abs(changed) - np.abs(expected))[inner], axis=(1, 2))
    assert (errors < 0.06 * np.linalg.norm(expected, axis=(1, 2))).all()


def test_steep_fields_and_short_repetitions_are_drawn():
    steep = sample(steep_b0_share=1, steep_b0_hz=90, b0_hz=0, short_repetition_share=1)
    slope_hz_per_mm = (
        np.abs(np.diff(steep.labels["b0"]))[steep.labels["brain"][:, 1:] & steep.labels["brain"][:, :-1]] / 1.72
    )
    assert 3 < np.percentile(slope_hz_per_mm, 99.5) < 15 and 0.5 <= steep.parameters["repetition_s"] <= 2


def test_settings_stored_without_an_imperfection_did_not_have_it():
    assert stored_settings({"nonidealities": {"b1": [1, 1]}}).nonidealities.steep_b0_share == 0


def test_a_label_map_is_painted_with_its_tissues_values(tmp_path):
    labels = np.zeros((60, 70, 12), np.int16)
    labels[2:58, 2:68], labels[6:30, 6:64], labels[30:54, 6:64] = 511, 2, 41
    labels[6:54, 6:10], labels[6:54, 10:14], labels[10:20, 30:40], labels[35:45, 30:40] = 3, 42, 4, 13
    nib.save(nib.Nifti1Image(labels, np.eye(4)), tmp_path / "head.nii")
    m0, t2, r2_prime, fat, brain = make_template(Source("labels", label_map=locate(tmp_path / "head.nii"))).maps[1]
    white, ventricle, pallidum = (22, 52), (13, 33), (38, 33)
    assert t2[white] == pytest.approx(0.065, rel=0.25) and t2[ventricle] > 0.5 and m0[ventricle] > m0[white]
    assert r2_prime[pallidum] > 1.5 * r2_prime[white] and fat[1, 1] and not brain[1, 1] and brain[white]
