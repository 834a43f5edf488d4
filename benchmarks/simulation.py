"""The simulator beside its peers, on one core, and the cost of finished samples: OUT [SAMPLES ...]."""

import sys
import time
import timeit
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.measure import data, peer, quickmri, report
from models.physics.signal import Phantom, simulate
from tasks.protocols.loading import load_protocol
from tasks.synthesis.heads import make_head

SIDE = 512
MRZERO_SPINS = 4096
PROTOCOL = "gre-moled-sage"


def head() -> dict[str, np.ndarray]:
    affine = np.diag([220 / SIDE, 220 / SIDE, 1, 1])
    affine[:3, 3] = -110, -127, 8
    made = make_head(0, (SIDE, SIDE, 1), affine)
    x, y = np.meshgrid(*[np.linspace(-1, 1, SIDE)] * 2, indexing="ij")
    return {"m0": made.m0[..., 0], "t1": made.t1[..., 0], "t2": made.t2[..., 0], "b0": 20 * x * y, "b1": x**0}


def signals(out: Path) -> dict[str, Any]:
    sequence, maps = data() / "oracle/benchmark.seq", head()
    protocol, spins = load_protocol(str(sequence)), np.flatnonzero(maps["m0"])
    figures: dict[str, Any] = {"spins": len(spins)}
    # MRzero's time is linear in the spins, and the whole head would take it a quarter of an hour.
    for name, chosen in (("blochsimulator", spins), ("mrzero", spins[:: len(spins) // MRZERO_SPINS])):
        part = maps | {"m0": maps["m0"] * np.isin(np.arange(SIDE**2), chosen).reshape(SIDE, SIDE)}
        np.savez(out / "head.npz", allow_pickle=False, **part)
        seconds = peer("peer_simulators.py", name, sequence, out / "head.npz", out / "signal.npy")
        theirs, ours = np.load(out / "signal.npy").ravel(), simulate(protocol, Phantom(**part))[0].ravel()
        difference = np.linalg.norm(ours * np.exp(1j * np.angle(np.vdot(ours, theirs))) - theirs) / np.linalg.norm(
            theirs
        )
        figures[name] = {"core_seconds": seconds * len(spins) / len(chosen), "difference": float(difference)}
    fastest = min(figures[name]["core_seconds"] for name in ("blochsimulator", "mrzero"))
    phantom = Phantom(**maps)
    cases = {
        "default": (phantom, False),
        "exact": (phantom, True),
        "all_81_pathways": (replace(phantom, b1=0.9), False),
    }
    for name, (case, exact) in cases.items():
        timer = timeit.Timer(lambda: simulate(protocol, case, exact=exact), timer=time.process_time)  # noqa: B023
        seconds = float(np.median(timer.repeat(21, 1)))
        figures[name] = {"core_seconds": seconds, "times_faster": fastest / seconds}
    return figures | {"fastest_peer": fastest}


def main(place: str, *sizes: str) -> None:
    out = Path(place)
    out.mkdir(parents=True, exist_ok=True)
    with threadpool_limits(1):
        figures = signals(out)
    runs = [(1, int(sizes[0])), *((2, int(size)) for size in sizes)] if sizes else []
    for workers, size in runs:
        cost = quickmri(
            "simulate", out / f"{workers}x{size}", "--protocol", PROTOCOL, "--samples", size, "--workers", workers
        )
        each = cost.core_seconds / size
        figures[f"{workers}x{size}"] = vars(cost) | {
            "per_sample": each,
            "peer_signal_over_sample": figures["fastest_peer"] / each,
        }
    report(figures)


if __name__ == "__main__":
    main(*sys.argv[1:])
