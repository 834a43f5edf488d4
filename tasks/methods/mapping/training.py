"""Training batches for the mapping, from a simulated set."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from models.mapping.network import COVERAGE, Mapper, MappingLoss, cropped, to_logs
from models.mapping.pretraining import MaskedPretraining, patch_mask
from models.mapping.slices import map_slices
from models.metrics import TISSUE_LIMIT
from tasks.methods.mapping.scoring import samples_sheet, score_maps
from tasks.methods.mapping.settings import MappingSettings
from tasks.simulated_set import SHARD, Dataset
from tasks.trainer.phase import Phase
from tasks.trainer.pool import Pool

CROP = 80
SHARDS_IN_MEMORY = 80
FLUID_WEIGHT, SCALP_WEIGHT = 0.4, 0.1
"""Beside brain tissue."""
FRESH_NOISE = 0.04
"""At most this is added, over the root mean square of the scan, so that no sample is seen twice."""
CALIBRATION_SAMPLES = 200
FAMILIAR_SAMPLES = 2000


def _half_turned(images: Tensor) -> Tensor:
    """About the centre at N // 2, as conjugating k-space turns them."""
    return images.flip(-2, -1).roll((1, 1), (-2, -1))


class MappingBatches:
    def __init__(self, task: "MappingTask", maps: tuple[str, ...], held_out: bool, rank: int) -> None:
        self._data, self._maps, self._size = task.data, maps, task.settings.batch
        self._indices = task.data.indices(held_out)[: CALIBRATION_SAMPLES if held_out else None]
        self._shards = np.unique(self._indices // SHARD)
        self._pool = Pool(self._load, len(self._shards), SHARDS_IN_MEMORY, 10, [task.settings.seed, rank])

    def _load(self, number: int) -> dict[str, np.ndarray]:
        indices = self._indices[self._indices // SHARD == self._shards[number]]
        return {name: self._data.read(name, indices) for name in ("kspace", "brain", *self._maps)}

    def _draw(self, step: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A scan, and its log times with their weight."""
        shard = self._pool.draw(step, rng)
        pick = rng.integers(len(shard["brain"]))
        kspace, brain, *maps = (torch.from_numpy(values[pick]) for values in shard.values())
        times = torch.stack(maps).float()
        weight = torch.where(times[:1] < 2 * TISSUE_LIMIT, 1, FLUID_WEIGHT).where(brain, SCALP_WEIGHT) * (times[:1] > 0)
        labels = torch.cat([to_logs(times), weight])
        return (kspace.conj().resolve_conj(), _half_turned(labels)) if rng.random() < 0.5 else (kspace, labels)

    def _windows(self, step: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Whole scans, and their labels around a random voxel of tissue."""
        kspace, labels = map(torch.stack, zip(*(self._draw(step, rng) for _ in range(self._size)), strict=True))
        matrix, weights = np.array(labels.shape[-2:]), labels[:, -1].numpy()
        shape = np.minimum(matrix, CROP)
        centres = np.array([np.divmod(rng.choice(np.flatnonzero(w == w.max())), matrix[1]) for w in weights])
        corners = torch.from_numpy(np.clip(centres - shape // 2, 0, matrix - shape))
        labels = cropped(labels, corners, shape.tolist())
        return kspace, corners, labels[:, :-1], labels[:, -1:]

    def masked_maps(self, step: int, rng: np.random.Generator) -> list[Tensor]:
        *_, logs, weight = self._windows(step, rng)
        return [logs, weight, patch_mask(logs.shape, torch.Generator().manual_seed(int(rng.integers(2**62))))]

    def scans(self, step: int, rng: np.random.Generator) -> list[Tensor]:
        kspace, *rest = self._windows(step, rng)
        parts = torch.view_as_real(kspace).flatten(1)
        sizes = FRESH_NOISE * parts.square().mean(1).sqrt() * torch.from_numpy(rng.random(len(parts), np.float32) ** 2)
        parts += sizes[:, None] * torch.from_numpy(rng.standard_normal(parts.shape, np.float32))
        return [kspace, *rest]


@dataclass(frozen=True)
class MappingTask:
    settings: MappingSettings
    data: Dataset

    def examples(self) -> int:
        return len(self.data.indices(held_out=False))

    def phases(self, model: nn.Module, rank: int) -> list[Phase]:
        assert isinstance(model, Mapper)
        training = MappingBatches(self, model.maps, False, rank)
        validation = MappingBatches(self, model.maps, True, rank).scans if len(self.data.indices(True)) else None
        mapping = Phase("mapping", 1.0, MappingLoss(model), training.scans, validation)
        if not self.settings.pretrain or self.settings.start_from:
            return [mapping]
        share = self.settings.pretrain_share
        return [Phase("pre-training", share, MaskedPretraining(model), training.masked_maps), mapping]

    def calibrate(self, model: nn.Module) -> None:
        """What training scans look like, and how wide an interval has to be to hold the truth as often as it says."""
        assert isinstance(model, Mapper)
        seen, unseen = (self.data.indices(held_out) for held_out in (False, True))
        parts = np.array_split(seen[:FAMILIAR_SAMPLES], -(-len(seen[:FAMILIAR_SAMPLES]) // SHARD))
        scans = (torch.from_numpy(self.data.read("kspace", part)).to(model.backbone.device) for part in parts)
        model.familiarity.fit(torch.cat([model.familiarity.traits(each) for each in scans]))
        indices = (unseen if len(unseen) else seen)[:CALIBRATION_SAMPLES]
        maps, widths, _ = map_slices(model, self.data.read("kspace", indices))
        for number, name in enumerate(model.maps):
            truth, estimate = self.data.read(name, indices), maps[:, number]
            tissue = self.data.read("brain", indices) & (truth < TISSUE_LIMIT) & (estimate > 0)
            if tissue.any():
                needed = np.abs(estimate - truth)[tissue] / widths[:, number][tissue]
                model.spread_scale[number] *= float(np.quantile(needed, COVERAGE))

    def scores(self, model: nn.Module) -> dict[str, float]:
        assert isinstance(model, Mapper)
        held_out = self.data.indices(held_out=True)[:CALIBRATION_SAMPLES]
        rows = score_maps(model, self.data, held_out) if len(held_out) else []
        names = ("voxel_error", "region_error", "bias")
        return {f"{row['map']}_{row['method']}_{name}": row[name] for row in rows for name in names}

    def picture(self, model: nn.Module) -> bytes:
        assert isinstance(model, Mapper)
        return samples_sheet(model, self.data, np.concatenate([self.data.indices(side) for side in (True, False)]))
