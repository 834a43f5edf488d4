"""Runs on the small study that the `study` fixture trains."""

from tests.cohorts import run

PROTOCOL = "gre-moled-sage"


def infer(root, model, **changes):
    return run(root / "out", cohort=(root / "in").url, infer={"model": model.url, **changes})


def retrain(study, out, steps=6, **changes):
    section = {
        "steps": steps,
        "batch": 2,
        "data": (study / "out/simulated").url,
        "out": out.url,
        "pretrain_share": 0.5,
        "pretrain": True,
    }
    return run(out, train={"mapping": section | changes})
