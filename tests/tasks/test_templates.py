import numpy as np
import pytest

from infra.errors import InputError
from infra.storage import locate
from tasks.cohort.discovery import discover
from tasks.cohort.pairing import template_scans
from tasks.simulate.templates import Source, make_template
from tests.cohorts import anat, head, save


def echo(seconds, t2=None):
    return np.float32(900 * head(1).m0 * np.exp(-seconds / (t2 or head(1).t2)))


def template_of(root, echo_times=None):
    return make_template(Source(*template_scans(discover(root.url).exams[0]), echo_times=echo_times))


def brain_t2(template):
    m0, t2, _, _, brain = template.maps.swapaxes(0, 1)
    return t2[m0 * brain > 0]


@pytest.mark.parametrize(
    ("names", "stated"),
    [
        (("PDw", "T2w"), (0.012, 0.09)),
        (("PDw", "T2w"), (12, "90")),
        (("PDw", "T2w"), None),
        (("echo-1_T2w", "echo-2_T2w"), (0.012, 0.09)),
        (("echo-2_T2w", "echo-1_T2w"), (0.012, 0.09)),
        (("echo-1_T2w", "echo-2_T2w"), None),
        (("echo-1_PDT2", "echo-2_PDT2"), (0.012, 0.09)),
    ],
)
def test_two_echoes_give_back_their_t2_however_they_are_named(tmp_path, names, stated):
    root = locate(tmp_path)
    for number, (name, seconds) in enumerate(zip(names, (0.012, 0.09), strict=True)):
        save(anat(root, "1", f"{name}.nii"), echo(seconds, t2=0.07))
        if stated:
            anat(root, "1", f"{name}.json").write_json({"EchoTime": stated[number]})
    given = (0.001, 0.5) if stated else (0.012, 0.09)  # What the sidecars state comes first.
    assert brain_t2(template_of(root, given)) == pytest.approx(0.07, rel=1e-3)


def test_both_echoes_in_one_file_and_a_map_in_milliseconds_serve_too(tmp_path):
    save(anat(locate(tmp_path / "a"), "1", "PDT2.nii"), np.stack([echo(0.01, 0.07), echo(0.1, 0.07)], -1))
    anat(locate(tmp_path / "a"), "1", "PDT2.json").write_json({"EchoTime": [0.01, 0.1]})
    save(anat(locate(tmp_path / "b"), "1", "T2map.nii"), np.float32(70 * (head(1).m0 > 0)))
    for name in "ab":
        assert brain_t2(template_of(locate(tmp_path / name))) == pytest.approx(0.07, rel=1e-3)


def test_a_lone_density_echo_is_not_taken_for_a_t2w(tmp_path):
    save(anat(root := locate(tmp_path), "1", "T2w.nii"), echo(0.008))
    anat(root, "1", "T2w.json").write_json({"EchoTime": 0.008})
    with pytest.raises(InputError, match="8 ms is too short for a T2w"):
        template_of(root)


@pytest.mark.parametrize(
    ("factor", "outcome", "cause"),
    [(1, "done", ""), (1.7, "doubt", "higher"), (3, "failed", "higher"), (0.3, "failed", "hardly brighter")],
)
def test_a_pdw_on_another_scale_is_noticed(tmp_path, factor, outcome, cause):
    root = locate(tmp_path)
    save(anat(root, "1", "PDw.nii"), echo(0.008) * np.float32(factor))
    save(anat(root, "1", "T2w.nii"), echo(0.1))
    try:
        words = " ".join(template_of(root, (0.008, 0.1)).figures.judge("").doubts)
        found = "doubt" if words else "done"
    except InputError as error:
        found, words = "failed", str(error)
    assert found == outcome and cause in words


def test_the_real_average_pair_is_sound(data):
    assert not template_of(locate(data / "pd-t2"), (0.008, 0.1)).figures.judge("").doubts


@pytest.mark.parametrize(("site", "times"), [("Guys", (0.008, 0.1)), ("HH", (0.008, 0.1)), ("IOP", (0.02, 0.08))])
def test_ixis_echo_times_apply_only_to_the_sites_that_publish_them(tmp_path, site, times):
    root = locate(tmp_path)
    for name, seconds in zip(("PD", "T2"), times, strict=True):
        save(root / f"IXI-{name}/IXI002-{site}-0828-{name}.nii", echo(seconds, t2=0.07))
    assert brain_t2(template_of(root, (0.02, 0.08))) == pytest.approx(0.07, rel=1e-3)
    if site == "IOP":
        with pytest.raises(InputError, match="--echo-times-ms"):
            template_of(root)
