"""Training batches for the mapping, from a simulated set."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from models.mapping import Mapper, MappingLoss, MaskedPretraining, features, patch_mask, to_logs
from models.metrics import TISSUE_LIMIT
from tasks.evaluate.maps import score_maps
from tasks.simulate.dataset import SHARD, Dataset
from tasks.train.phase import Phase
from tasks.train.pool import Pool
from tasks.train.settings import MappingSettings

CROP = 64
SHARDS_IN_MEMORY = 80
MINOR_WEIGHT = 0.15
"""Of scalp and fluid, beside brain tissue."""
FRESH_NOISE = 0.02
"""At most this is added, over the root mean square of the tissue, so that no sample is seen twice."""


class MappingBatches:
    def __init__(self, task: "MappingTask", model: Mapper, rank: int) -> None:
        self._data, self._model, self._size = task.data, model, task.settings.batch
        training = np.flatnonzero(~task.data.is_validation(np.arange(task.data.samples)))
        self._shards = np.unique(training // SHARD)
        self._pool = Pool(self._load, len(self._shards), SHARDS_IN_MEMORY, 10, [task.settings.seed, rank])

    def _load(self, number: int) -> dict[str, np.ndarray]:
        start = int(self._shards[number]) * SHARD
        stop = min(start + SHARD, self._data.samples)
        training = ~self._data.is_validation(np.arange(start, stop))
        names = ("kspace", "brain", *self._model.maps)
        return {name: self._data.arrays.read(name, slice(start, stop))[training] for name in names}

    def _draw(self, step: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        shards = [self._pool.draw(step, rng) for _ in range(self._size)]
        picks = [rng.integers(len(shard["brain"])) for shard in shards]

        def stacked(name: str) -> Tensor:
            return torch.from_numpy(np.stack([shard[name][pick] for shard, pick in zip(shards, picks, strict=True)]))

        times = torch.stack([stacked(name) for name in self._model.maps], 1).float()
        tissue = stacked("brain")[:, None] & (times[:, :1] < 1.5 * TISSUE_LIMIT)
        return stacked("kspace"), to_logs(times), tissue.float().clamp(min=MINOR_WEIGHT) * (times[:, :1] > 0)

    @staticmethod
    def _cropped(rng: np.random.Generator, weight: Tensor, *images: Tensor) -> list[Tensor]:
        """Around a random voxel of each head."""
        windows = []
        for plane in weight[:, 0].numpy():
            centre = np.unravel_index(rng.choice(np.flatnonzero(plane == plane.max())), plane.shape)
            corner = np.clip(np.array(centre) - CROP // 2, 0, np.maximum(0, np.array(plane.shape) - CROP))
            windows.append([slice(start, start + CROP) for start in corner])
        return [torch.stack([each[:, x, y] for each, (x, y) in zip(image, windows, strict=True)]) for image in images]

    def masked_maps(self, step: int, rng: np.random.Generator) -> list[Tensor]:
        _, logs, weight = self._draw(step, rng)
        logs, weight = self._cropped(rng, weight, logs, weight)
        return [logs, weight, patch_mask(logs.shape, torch.Generator().manual_seed(int(rng.integers(2**62))))]

    def scans(self, step: int, rng: np.random.Generator) -> list[Tensor]:
        kspace, logs, weight = self._draw(step, rng)
        device = next(self._model.parameters()).device
        size = (
            2
            * torch.view_as_real(kspace).flatten(1).std(1)
            * torch.from_numpy(rng.random(len(kspace), np.float32) ** 2)
        )
        noise = torch.view_as_complex(torch.from_numpy(rng.standard_normal((*kspace.shape, 2), np.float32)))
        inputs = features((kspace + FRESH_NOISE * size.view(-1, 1, 1, 1) * noise).to(device), self._model.spec)
        return self._cropped(rng, weight, inputs, logs, weight)


@dataclass(frozen=True)
class MappingTask:
    settings: MappingSettings
    data: Dataset

    def phases(self, model: nn.Module, rank: int) -> list[Phase]:
        assert isinstance(model, Mapper)
        batches = MappingBatches(self, model, rank)
        mapping = Phase("mapping", 1.0, MappingLoss(model), batches.scans)
        if not self.settings.pretrain:
            return [mapping]
        return [
            Phase("pre-training", self.settings.pretrain_share, MaskedPretraining(model), batches.masked_maps),
            mapping,
        ]

    def scores(self, model: nn.Module) -> dict[str, float]:
        assert isinstance(model, Mapper)
        held_out = np.flatnonzero(self.data.is_validation(np.arange(self.data.samples)))[:100]
        rows = score_maps(model, self.data, held_out) if len(held_out) else []
        return {f"{row['map']}_{row['method']}_{name}": row[name] for row in rows for name in ("voxel_error", "bias")}
