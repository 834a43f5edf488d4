"""Train on two subjects of ms-1mm, and reconstruct the third from its T1w and a fast scan: ROOT [TRAINING FLAGS].

ROOT, a folder or an s3:// URL, holds input, work area and output. Both commands then run again, and must reuse all.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.measure import data, quickmri, report, score
from infra.storage import locate
from tasks.runner.overview import Overview


def main(place: str, *flags: str) -> None:
    root, source, local = locate(place), data() / "ms-1mm", Path(tempfile.mkdtemp())
    truth, fast = source / "sub-26/anat/sub-26_T2w.nii.gz", local / "sub-26/anat/sub-26_acq-fast_T2w.nii.gz"
    score("undersample", truth, fast)
    for name, folder, pattern in (
        ("train", source, "sub-[01]*/*/*"),
        ("test", source, "sub-26/*/*T1w*"),
        ("test", local, "*/*/*"),
    ):
        for path in folder.glob(pattern):
            (root / f"{name}/{path.relative_to(folder)}").write(path.read_bytes())
    shared = ("--work", root / "work", "--workers", 2)
    commands = {
        "trained": ("train", "recon", root / "trained", "--cohort", root / "train", *flags, *shared),
        "results": ("infer", root / "test", root / "results", "--model", root / "trained/model", *shared),
    }
    first = {name: quickmri(*command) for name, command in commands.items()}
    again = {name: quickmri(*command) for name, command in commands.items()}
    result = local / "result.nii.gz"
    result.write_bytes((root / "results/sub-26/anat/sub-26_acq-fast_desc-recon_T2w.nii.gz").read())
    statuses = sorted({row.status for name in commands for row in Overview.read(root / name).latest})
    steps = (root / "trained/model/bundle.json").read_json()["training"]["steps"]
    report(
        {**score("recon", truth, fast, result), "steps": steps, "first": first, "again": again, "again_did": statuses}
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
