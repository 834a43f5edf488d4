"""Train on a simulated gre-moled-sage set alone, and map the real slice: SIMULATED OUT [TRAINING FLAGS]."""

import json
import sys
from pathlib import Path

from benchmarks.measure import data, quickmri, report, score


def main(simulated: str, place: str, *flags: str) -> None:
    out, reference = Path(place), data() / "reference/gre-moled"
    quickmri("train", "mapping", out / "trained", "--data", simulated, *flags)
    cost = quickmri("infer", data() / "gre-moled", out / "results", "--model", out / "trained/model")
    result = out / "results/sub-01/anat/sub-01_acq-moled_desc-recon_T2starmap.nii.gz"
    card = json.loads((out / "trained/model/bundle.json").read_text())
    real = score("map", reference / "sub-01_T2starmap.nii.gz", reference / "sub-01_brain.nii.gz", result)
    report({"real": real, "held_out_template": card["scores"], "steps": card["training"]["steps"], "infer": cost})


if __name__ == "__main__":
    main(*sys.argv[1:])
