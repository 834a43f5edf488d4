"""The cost of feeding one training worker from exams of the paper's size."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import main
from infra.arrays import group_files
from infra.environment import keep_freed_memory, limit_threads
from infra.storage import Location, locate
from tasks.trainer.crops import ExamCrops
from tasks.trainer.stream import Share

SHAPE = (261, 336, 336)
CROP = (192, 192)
WARM_UP_STEPS, STEPS = 32, 640


def _write_exam(location: Location) -> None:
    """Write a head of noise, which is the slowest content to decompress."""
    axes = np.ix_(*(np.linspace(-1, 1, size, dtype=np.float32) for size in SHAPE))
    noise = np.random.default_rng(0).random(SHAPE, np.float32)
    arrays: dict[str, Any] = {"t1": noise, "t2": noise, "mask": sum(axis**2 for axis in axes) < 0.5}
    attributes = {"affine": np.eye(4).tolist(), "levels": {"t1": 1.0, "fast": 1.0}}
    for path, content in group_files(location.name, arrays, attributes).items():
        (location.parent / path).write(content)


def _load_batches(exam: Location) -> dict[str, float]:
    """Load the batches of one of eight workers from 9,000 exams. They share a file, but each is opened and read."""
    limit_threads(1)
    keep_freed_memory()
    crops = ExamCrops([exam] * 9000, 3, Share(seed=0, batch=8, rank=3, workers=8))
    clock = []
    for step in range(WARM_UP_STEPS + STEPS):
        crops.around_brain_voxels(step, np.random.default_rng(step), CROP)
        clock.append(time.process_time())
    return {
        "cpu_ms_per_batch": 1000 * (clock[-1] - clock[WARM_UP_STEPS - 1]) / STEPS,
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def loading(out: Path) -> dict[str, Any]:
    """Measure the CPU time of all threads per batch of eight crops, and the peak memory of a fresh process."""
    exam = locate(out / "exam.zarr")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        pool.submit(_write_exam, exam).result()
        return pool.submit(_load_batches, exam).result()


if __name__ == "__main__":
    main(loading)
