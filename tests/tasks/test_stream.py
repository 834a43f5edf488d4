import pickle
from collections import Counter

import numpy as np
import pytest
import torch

from infra.arrays import group_files
from infra.storage import locate
from tasks.trainer.crops import CROPS_PER_SLAB, ExamCrops
from tasks.trainer.stream import LANES, PARTS_PER_LANE, Share, Stream


def named(item, piece):
    return item, piece


def test_eight_workers_reach_each_of_9000_exams_once_in_a_pass():
    reads = Counter()
    for rank in range(8):
        stream = Stream(lambda item, _: reads.update([item]), 9000, Share(0, 8, rank, 8), CROPS_PER_SLAB)
        for step in range(9000 // 8 * CROPS_PER_SLAB // 8):
            stream.parts(step)
    assert sorted(reads) == list(range(9000))
    # Only the windows that reach into the next pass read an exam again.
    assert reads.total() <= 9000 + 8 * LANES * PARTS_PER_LANE


@pytest.mark.parametrize(("items", "workers", "steps"), [(1000, 3, 48), (64, 1, 8), (3, 8, 4), (500, 1, 333)])
def test_a_short_run_still_reaches_every_exam(items, workers, steps):
    streams = [Stream(named, items, Share(5, 8, rank, workers, steps), CROPS_PER_SLAB) for rank in range(workers)]
    seen = {item for stream in streams for step in range(steps) for item, _ in stream.parts(step)}
    assert seen == set(range(items))


def test_a_batch_depends_on_the_seed_the_worker_and_the_step_alone():
    def stream(seed=0, rank=0):
        return Stream(named, 500, Share(seed, 8, rank, 2), 16, pieces=4)

    undisturbed = stream()
    batches = [undisturbed.parts(step) for step in range(50)]
    assert stream().parts(37) == pickle.loads(pickle.dumps(undisturbed)).parts(37) == batches[37]
    assert len(set(batches[37])) == 8
    assert not set(stream(rank=1).parts(37)) & set(batches[37]) and stream(seed=1).parts(37) != batches[37]


def test_memory_holds_a_bounded_number_of_parts():
    class Part:
        alive = 0

        def __init__(self, *_):
            Part.alive += 1

        def __del__(self):
            Part.alive -= 1

    stream = Stream(Part, 9000, Share(0, 8), 8)
    for step in range(500):
        stream.parts(step)
    assert Part.alive <= LANES * (PARTS_PER_LANE + 1)


def write_exam(path, mask):
    """Each voxel of the T1w holds its slice, and each of the T2w its place within the slice."""
    level, row, column = np.indices(mask.shape, np.float32)
    arrays = {"t1": 2 * (level + 1), "t2": 4 * (row * mask.shape[2] + column + 1), "mask": mask}
    attributes = {"affine": np.diag([3, 1, 2, 1])[[1, 2, 0, 3]].tolist(), "levels": {"t1": 2, "fast": 4}}
    for name, content in group_files("exam.zarr", arrays, attributes).items():
        locate(path / name).write(content)
    return locate(path / "exam.zarr")


def test_crops_are_centred_on_the_brain_and_cover_its_slices(tmp_path):
    mask = np.zeros((40, 20, 30), bool)
    mask[:25, 2:9, 20:28] = True
    source, middles = ExamCrops([write_exam(tmp_path, mask)], 3, Share(0, 32, steps=None)), set()
    for step in range(16):
        crops, spacing = source.around_brain_voxels(step, np.random.default_rng(step), (8, 12))
        assert spacing.tolist() == [[3, 1, 2]] * 32 and crops[:, 2, 1, 4, 6].all()
        for t1, t2, _ in crops.float():
            level, (row, column) = int(t1[1, 4, 6]) - 1, divmod(int(t2[1, 4, 6]) - 1, 30)
            expected = np.pad(np.arange(1.0, 601).reshape(20, 30), ((4, 4), (6, 6)))
            assert np.array_equal(t2[1], expected[row : row + 8, column : column + 12])
            assert t1[:, 4, 6].tolist() == [max(level, 1), level + 1, level + 2]
            middles.add(level)
    assert middles == set(range(25))


def test_whole_slices_of_different_sizes_share_a_batch_however_small_the_brain(tmp_path):
    masks = [np.zeros(shape, bool) for shape in ((64, 6, 10), (2, 8, 8))]
    masks[0][9, 3, 5] = masks[1][1, 4, 4] = True
    exams = [write_exam(tmp_path / str(number), mask) for number, mask in enumerate(masks)]
    (windows,) = ExamCrops(exams, 3, Share(0, 8)).whole_slices(0, np.random.default_rng(0))
    assert windows.shape == (8, 3, 3, 8, 10) and torch.equal(windows[:, 2, 1, 4, 5], torch.ones(8).half())
    assert set(windows[:, 0, 1, 4, 5].tolist()) == {10, 2}
