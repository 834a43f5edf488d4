import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from infra.ownership import OwnedFolder
from infra.storage import locate
from infra.tables import read_table
from tasks.anatomy.quality import AnatomyFigures
from tasks.demo.cohort import moled_exam
from tasks.protocols.loading import load_protocol
from tasks.report.charts import Axis
from tasks.report.page import report_page
from tasks.report.words import cell_text, each_sentence_once, heading_of
from tasks.runner.items import Completion
from tasks.runner.overview import Finished, Overview, finished_row
from tasks.runner.status import Row
from tests.cohorts import QUICK, add_subject, anat, head, run, save
from tests.tasks.test_pictures import tiles

MARKUP = "=1+1</pre></script><script>document.title='run'</script>'\"<b>"
SCRIPT = """<script type="module">
const $ = selector => document.querySelector(selector), pause = ms => new Promise(done => setTimeout(done, ms));
const texts = selector => [...document.querySelectorAll(selector)].map(node => node.textContent.trim());
const click = (query, text) => [...document.querySelectorAll(query)].find(n => n.textContent.includes(text)).click();
const set = (query, value, kind = "input") => { $(query).value = value; $(query).dispatchEvent(new Event(kind)); };
const pixels = () => $("#stage canvas").toDataURL(), seen = {};
try { %s } catch (error) { seen.error = String(error); }
document.body.append(Object.assign(document.createElement("data"), {textContent: JSON.stringify(seen), hidden: true}));
</script>"""


def in_browser(folder, steps, size="1280,900"):
    """Carry out some steps on the report in Chromium. Return what they noted in `seen`, and a screenshot."""
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the path")
    (page := folder / "driven.html").write_text((folder / "report.html").read_text() + SCRIPT % steps)
    flags = "--headless --disable-gpu --disable-background-networking --disable-component-update --no-first-run"
    flags += f" --allow-file-access-from-files --virtual-time-budget=8000 --window-size={size} --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    places = [f"--user-data-dir={folder}/profile", f"--screenshot={folder}/shot.png", page.as_uri()]
    command = [chromium, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", *places]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=400).stdout
    seen = json.loads(html.unescape(re.search('<data hidden="">(.*)</data>', dom)[1]))
    assert "error" not in seen and "<title>quickmri report</title>" in dom, seen
    return seen, np.asarray(Image.open(folder / "shot.png").convert("RGB")).astype(int)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, no_cluster):
    """The results of both methods, with a subject that was trained on, a doubt and a failure."""
    root = locate(folder := tmp_path_factory.mktemp("report"))
    for seed, label in enumerate(("seen", "lobe", "broken"), 1):
        add_subject(root / "in", label, seed)
    lobeless = head(2).brain.copy()
    lobeless[40:, :42] = False
    save(anat(root / "in", "lobe", "desc-brain_mask.nii.gz"), np.uint8(lobeless))
    anat(root / "in", "broken", "T1w.nii.gz").write(b"not an image")
    scan, _, affine = moled_exam(5, load_protocol("se-moled"), 2)
    save(anat(root / "in", "maps", "acq-moled_T2w.nii"), scan, affine)
    training = {"steps": 2, "batch": 1, "network": "compact", "validation_subjects": 0, "preprocess": QUICK}
    cohort = (root / "in").url
    run(root / "out", cohort=cohort, train={"recon": training | {"participant_label": "seen"}}, evaluate={})
    run(root / "out", cohort=cohort, infer={"model": "se-moled", "protocol": "se-moled"})
    return folder / "out"


def test_a_reader_finds_what_needs_attention_and_pages_through_a_scan(mixed):
    steps = """
    seen.first = texts("#list tbody tr")[0];
    seen.trainedOn = texts("#list tr:has(small) a");
    seen.axes = texts("svg text");
    click("#totals button", "Failed"); seen.failed = texts("#list a");
    click("#totals button", "Scans"); set("#search", "MAPS moled"); seen.found = texts("#list a");
    click("#list a", "sub-maps"); await pause(500);
    seen.layers = texts("#layers button"); seen.scale = texts("#scale span"); seen.figures = texts("#figures tr");
    location.hash = "sub-lobe"; await pause(500);
    const drawn = new Set([pixels()]);
    for (const key of ["ArrowUp", "ArrowLeft"]) {
      document.body.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true})); drawn.add(pixels());
    }
    $("#blink").click(); await pause(600); drawn.add(pixels()); $("#blink").click();
    set("#zoom", 2); drawn.add(pixels()); set("#zoom", 1);
    Object.assign(seen, {drawn: drawn.size, caption: $("#caption").textContent, sides: texts("#stage > span")});
    """
    seen, shot = in_browser(mixed, steps)
    assert (
        seen["first"].startswith("sub-broken") and "not a NIfTI" in seen["first"] and seen["failed"] == ["sub-broken"]
    )
    assert set(seen["trainedOn"]) == {"sub-seen"} and seen["found"] == ["sub-maps_acq-moled"]
    assert {"Step", "Loss", "Scans", "Gain (dB)"} <= set(seen["axes"])
    assert {"T2", "T2 uncertainty", "Scan", "k-space"} <= set(seen["layers"]) and seen["scale"] == [
        "200 ms",
        "100",
        "0",
    ]
    assert any("doubt over" in row and "unlike the training scans" in row for row in seen["figures"])
    assert seen["drawn"] == 5 and re.search(r"Slice \d+ of 40", seen["caption"]) and seen["sides"] == list("RLAP")
    assert (
        300 < np.count_nonzero(np.abs(shot - (255, 77, 61)).max(-1) < 10) < 12_000
    )  # The mask's outline is a thin line.


def test_the_picture_shows_the_lobe_that_a_mask_misses_and_no_skin(mixed):
    picture = next(mixed.glob("evaluation/figures/sub-lobe*.jpg")).read_bytes()
    drawn, mask = tiles(picture, "T1w") > 60, tiles(picture, "Brain mask") > 127
    missed = ndimage.binary_erosion(drawn & ~mask, np.ones((1, 15, 15)))
    level = missed.sum((1, 2)).argmax()
    rows, columns = np.array(ndimage.center_of_mass(missed[level])) / mask.shape[1:]
    assert (
        missed[level].sum() > 0.1 * mask[level].sum() and rows > 0.5 and columns < 0.5
    )  # It is the right, at the back.


def test_the_methods_say_once_what_ran_and_nothing_else(mixed):
    methods = re.search(r"<p>Data were processed.*", (mixed / "report.html").read_text())[0]
    for words in ("under-sampled retrospectively", "trained for 2 steps", "Relaxation maps come", "user&#39;s own"):
        assert methods.count(words) == 1, methods
    assert "deepbet" not in methods and "fine-tuned" not in methods


def test_wording_and_axes():
    assert each_sentence_once(["A one. C et al., 2018.", "A one. B two. C et al., 2018.", ""]) == [
        *("A one.", "B two.", "C et al., 2018.")
    ]
    assert (heading_of("voxel_error"), cell_text("voxel_error", "0.0412345")) == ("Voxel error (%)", "4.1")
    assert (heading_of("psnr_db"), cell_text("psnr_db", "27.2345"), cell_text("subject", "007")) == (
        "PSNR (dB)",
        "27.2",
        "007",
    )
    assert Axis.over([0.013, 0.37]).ticks == [0, 0.1, 0.2, 0.3, 0.4] and Axis.over([0, 0]).share(0) == 0


@pytest.fixture
def large_report(tmp_path):
    out, finished = locate(tmp_path), []
    Image.new("RGB", (880, 476)).save(tmp_path / "a.jpg")
    for number in range(2000):
        figures = AnatomyFigures(mask="head", stripped=False, registration_mm=number / 49, T1w_noise=0.1 - number / 2e4)
        named = {"stage": "infer", "item": f"sub-{number}", "subject": str(number)}
        finished.append(Finished(out, "infer", Completion(**named, judgement=figures.judge(""), picture="a.jpg")))
    rows = [finished_row(each.completion, "done", "infer") for each in finished]
    rows.append(Row(MARKUP, "", "infer", "failed", MARKUP, MARKUP))
    (out / "report.html").write(report_page(out, rows, finished, {"cohort": MARKUP}))
    Overview(rows).store(OwnedFolder(out))
    return tmp_path


def test_two_thousand_scans_can_be_sorted_on_a_phone_and_markup_stays_text(large_report):
    page = (large_report / "report.html").read_text()
    assert page.count("<script") == 2 and "<b>" not in page and "://" not in page
    assert {read_table(locate(large_report) / "status.tsv")[-1][name] for name in ("subject", "reason")} == {
        f"'{MARKUP}"
    }
    steps = """
    seen.totals = texts("#totals strong"); seen.first = texts("#list a").slice(0, 2);
    set("#sort", "name", "change"); seen.byName = texts("#list a").slice(1, 4);
    set("#sort", "T1w_noise", "change"); $("#reverse").click(); seen.leastNoise = texts("#list a")[0];
    seen.overflow = document.documentElement.scrollWidth - innerWidth;
    $("#more").click(); seen.rows = texts("#list a").length;
    location.hash = "sub-1999"; await pause(300);
    seen.figure = texts("#figures .doubt td"); seen.plain = $("#plain").naturalWidth;
    """
    seen, _ = in_browser(large_report, steps, "500,900")
    assert seen["totals"] == ["2001", "1", "39", "1961", "0"] and seen["first"] == [MARKUP, "sub-1999"]
    assert seen["byName"] == ["sub-0", "sub-1", "sub-2"] and seen["leastNoise"] == "sub-1999"
    assert seen["overflow"] <= 0 and seen["rows"] == 2001 and seen["plain"] == 880
    assert seen["figure"][1:] == ["40.8 mm", "doubt over 40 mm"] and "mean distance" in seen["figure"][0]
