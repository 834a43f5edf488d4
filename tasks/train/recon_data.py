"""Training batches for the reconstruction, under-sampled as they are drawn."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from infra.storage import Location
from models.fields import random_field
from models.kspace import central_lines
from models.recon import ReconLoss, Reconstructor, low_pass
from tasks.preprocess.prepared import OpenExam
from tasks.train.phase import Phase
from tasks.train.pool import Pool
from tasks.train.settings import ReconSettings

PATCH = (32, 120)
"""Long along phase encoding, where the missing detail has to be inferred from far around."""
OUTSIDE_WEIGHT = 0.1
EXAMS_IN_MEMORY = 12
T1_MISSING_SHARE = 0.04


@dataclass(frozen=True)
class _Exam:
    volumes: Tensor
    """T1w, T2w and mask, shape (3, slices, readout, phase)."""
    brain: np.ndarray
    """Indices of some voxels in the mask."""
    isotropic: bool


def _load(location: Location) -> _Exam:
    exam = OpenExam(location)
    mask = exam.read("mask")
    volumes = torch.from_numpy(np.stack([exam.levelled("t1"), exam.levelled("t2"), mask], dtype=np.float16))
    brain = np.column_stack(np.unravel_index(np.flatnonzero(mask)[::11], mask.shape))
    return _Exam(volumes, brain, exam.grid.spacing.max() < 1.3 * exam.grid.spacing.min())


def _window(volumes: Tensor, centre: int, slices: int) -> Tensor:
    return volumes[:, (torch.arange(slices) + centre - slices // 2).clamp(0, volumes.shape[1] - 1)].float()


def _posed_patch(exam: _Exam, slices: int, rng: np.random.Generator) -> Tensor:
    """Around a random brain voxel, at a random angle and scale; from any plane where voxels are cubes."""
    axes = rng.permutation(3) if exam.isotropic and rng.random() < 0.4 else np.arange(3)
    centre = exam.brain[rng.integers(len(exam.brain))][axes]
    window = _window(exam.volumes.permute(0, *(axes + 1)), centre[0], slices)
    angle = rng.normal(0, 0.2) if rng.random() < 0.6 else rng.uniform(0, 2 * np.pi)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * rng.choice([-1, 1], 2)
    offsets = np.stack(np.meshgrid(*(np.arange(size) - size / 2 for size in PATCH), indexing="ij"), -1)
    points = centre[1:] + offsets @ turn.T * np.exp(rng.uniform(-0.2, 0.25))
    grid = torch.from_numpy((2 * points + 1) / window.shape[-2:] - 1).float().flip(-1)
    patch = functional.grid_sample(window.flatten(0, 1)[None], grid[None], "bicubic", align_corners=False)
    patch = patch.view(3, slices, *PATCH).clamp(min=0)
    return patch.flip(1) if rng.random() < 0.5 else patch


def _varied(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Another scanner's contrast, shading and noise."""
    shading = torch.from_numpy(np.exp(rng.normal(0, 0.1) + 0.04 * random_field(rng, PATCH, (1, 2))))
    noise = torch.from_numpy(rng.standard_normal(image.shape, np.float32)) * rng.uniform(0, 0.012)
    return (image ** np.exp(rng.normal(0, 0.15)) * shading + noise * (image > 0.02)).abs().float()


class ReconBatches:
    def __init__(self, task: "ReconTask", rank: int) -> None:
        self._task = task
        seed = [task.settings.seed, rank]
        self._pool = Pool(lambda number: _load(task.exams[number]), len(task.exams), EXAMS_IN_MEMORY, 50, seed)

    def _patches(self, step: int, rng: np.random.Generator) -> Tensor:
        patches = []
        for _ in range(self._task.settings.batch):
            t1, t2, mask = _posed_patch(self._pool.draw(step, rng), self._task.settings.slices, rng)
            patches.append(torch.stack([_varied(t1, rng) * (rng.random() > T1_MISSING_SHARE), _varied(t2, rng), mask]))
        return torch.stack(patches, 1)

    def _whole_slices(self, step: int, rng: np.random.Generator) -> Tensor:
        exam, settings = self._pool.draw(step, rng), self._task.settings
        centres = rng.choice(np.unique(exam.brain[:, 0]), settings.batch)
        windows = [_window(exam.volumes, centre, settings.slices) for centre in centres]
        return torch.stack([window.flip(2) if rng.random() < 0.5 else window for window in windows], 1)

    def __call__(self, step: int, rng: np.random.Generator) -> tuple[Tensor, ...]:
        augment = self._task.settings.augment
        t1, t2, mask = self._patches(step, rng) if augment else self._whole_slices(step, rng)
        lines = central_lines(t2.shape[-1], self._task.ratio)
        weight = mask.clamp(OUTSIDE_WEIGHT if augment else 1, 1)
        return t1, low_pass(t2, lines).abs(), torch.tensor(lines), t2, weight


@dataclass(frozen=True)
class ReconTask:
    settings: ReconSettings
    exams: tuple[Location, ...]
    ratio: float

    def phases(self, model: nn.Module, rank: int) -> list[Phase]:
        assert isinstance(model, Reconstructor)
        return [Phase("reconstruction", 1.0, ReconLoss(model), ReconBatches(self, rank))]

    def scores(self, model: nn.Module) -> dict[str, float]:
        """Every exam is trained on; `quickmri evaluate` scores others."""
        return {}
