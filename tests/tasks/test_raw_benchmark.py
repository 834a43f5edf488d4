"""The benchmark's scanner and its way to BART."""

import shutil

import numpy as np
import pytest

from benchmarks.peer_bart import bart_images
from benchmarks.raw_scanner import write_raw
from infra.storage import locate
from tasks.cohort.volumes import Volume
from tasks.raw_scans.scan import open_scan
from tests.raw_files import lopsided


@pytest.mark.skipif(not shutil.which("bart"), reason="Debian's bart is not installed")
def test_bart_unfolds_the_benchmarks_scan(tmp_path):
    truth, affine = lopsided((2, 40, 48)), np.diag([5.0, 4, -4, 1])[[1, 2, 0, 3]]
    write_raw(tmp_path / "scan.mrd", Volume(truth, affine), np.arange(-24, 24, 2), coils=6)
    with open_scan(locate(tmp_path / "scan.mrd")) as scan:
        assert np.allclose(np.array(scan.geometry.affine)[:, [2, 0, 1, 3]], affine)
        ((_, image, seconds),) = bart_images(scan.read(1), ["-R T:3:0:0.005 -i 30"])
    assert np.corrcoef(image.ravel(), truth[1].ravel())[0, 1] > 0.98 and seconds > 0
