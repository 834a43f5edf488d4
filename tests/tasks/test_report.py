import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from infra.ownership import OwnedFolder
from infra.storage import locate
from infra.tables import read_table
from models.kspace import to_image, to_kspace
from tasks.demo.cohort import moled_exam
from tasks.protocols.loading import load_protocol
from tasks.quality import Judgement
from tasks.report.page import report_page
from tasks.runner.items import Completion
from tasks.runner.overview import Finished, Overview, finished_row
from tasks.runner.status import Row
from tests.cohorts import QUICK, add_subject, anat, head, images, run, save

pytestmark = pytest.mark.usefixtures("no_cluster")
CHROMIUM = shutil.which("chromium")
MARKUP = "=1+1</pre><script>document.title='run'</script>'\"<b>"


def order(page):
    return re.findall(r"<h3>(.*?)</h3>", page)


def test_planted_faults_fail_or_lead(tmp_path):
    root = locate(tmp_path)
    for label in ("good", "swapped", "mask", "twice"):
        add_subject(root / "in", label, 1)
        brain = np.roll(head(1).brain, 9 * (label == "mask"), 0)
        save(anat(root / "in", label, "desc-brain_mask.nii.gz"), np.uint8(brain))
    save(anat(root / "in", "swapped", "T1w.nii.gz"), images(1)[0][:, ::-1, ::-1].copy())
    save(anat(root / "in", "twice", "T1w.nii.gz"), images(1)[1])
    scans, _, affine = moled_exam(5, load_protocol("se-moled"), 2)
    spiked = to_kspace(scans, (0, 1))
    spiked[100, 40, 1] = 0.3 * np.abs(spiked).max()
    for label, voxels in (("clean", scans), ("spiked", to_image(spiked, (0, 1)))):
        save(anat(root / "in", label, "acq-moled_T2w.nii"), voxels, affine)
    run(root / "out", cohort=(root / "in").url, preprocess=QUICK, infer={"model": "se-moled", "protocol": "se-moled"})
    page = (root / "out/report.html").read().decode()
    assert set(order(page)[:4]) == {"sub-swapped", "sub-mask", "sub-spiked_acq-moled", "sub-twice"}
    assert set(order(page)[4:]) == {"sub-good", "sub-clean_acq-moled"} and len(order(page)) == 6
    assert "contrast of a T2w" in page
    pictures = re.findall(r'src="(.*?)"', page)
    assert len(pictures) == 5 and all((tmp_path / "out" / path).exists() for path in pictures)


@pytest.mark.parametrize(("recipe", "own_mask"), [("default", False), ("paper", False), ("paper", True)])
def test_the_skin_is_never_drawn(tmp_path, recipe, own_mask):
    root, drawn = locate(tmp_path), []
    add_subject(root / "in", "1", 1)
    if own_mask:
        save(anat(root / "in", "1", "desc-brain_mask.nii.gz"), np.uint8(head(1).m0 > 0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tasks.pictures.exam.sheet", lambda rows: drawn.extend(rows) or b"")
        run(root / "out", cohort=(root / "in").url, preprocess=QUICK | {"recipe": recipe})
    assert anat(root / "out", "1", "desc-preproc_T1w.json").read_json()["SkullStripped"] == own_mask
    heads = np.moveaxis(head(1).m0 > 0, -1, 0)
    for panel in (panel for row in drawn for panel in row):
        assert 0.3 < np.count_nonzero(panel.plane) / heads.sum((1, 2)).max() < (0.9 if own_mask else 0.8)
    assert len(drawn) == 2


@pytest.fixture
def large_report(tmp_path):
    out, finished = locate(tmp_path), []
    Image.new("RGB", (880, 476)).save(tmp_path / "a.jpg")
    for number in range(2000):
        judgement = Judgement(concern=number / 1000, figures={"misfit": number / 1000})
        named = {"stage": "infer", "item": f"sub-{number}", "subject": str(number)}
        finished.append(Finished(out, "infer", Completion(**named, judgement=judgement, picture="a.jpg")))
    rows = [finished_row(each.completion, "done", "infer") for each in finished]
    rows.append(Row(MARKUP, "", "infer", "failed", MARKUP, MARKUP))
    (out / "report.html").write(report_page(out, rows, finished, {"cohort": MARKUP}))
    Overview(rows).store(OwnedFolder(out))
    return out


def test_markup_and_formulas_stay_text(large_report):
    page = (large_report / "report.html").read().decode()
    assert page.count("<script>") == 1 and "<b>" not in page and "://" not in page
    assert {read_table(large_report / "status.tsv")[-1][name] for name in ("subject", "reason")} == {f"'{MARKUP}"}


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the path")
def test_a_browser_shows_the_worst_first_and_sorts(large_report, tmp_path):
    assert order((large_report / "report.html").read().decode())[1:3] == ["sub-1999", "sub-1998"]
    with open(tmp_path / "report.html", "a") as page:
        page.write("<script>document.querySelector('button[value=name]').click()</script>")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    command = [
        CHROMIUM,
        *flags,
        *["--no-sandbox"] * (os.geteuid() == 0),
        "--dump-dom",
        (tmp_path / "report.html").as_uri(),
    ]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>quickmri report</title>" in shown and order(shown)[1:4] == ["sub-0", "sub-1", "sub-2"]
