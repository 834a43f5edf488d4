"""Training batches for the mapping, from a simulated set."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from models.mapping.network import COVERAGE, Mapper, MappingLoss, cropped, to_logs
from models.mapping.pretraining import MaskedPretraining, patch_mask
from models.mapping.slices import map_slices
from models.metrics import TISSUE_LIMIT
from tasks.methods.mapping.scoring import samples_sheet, score_maps
from tasks.methods.mapping.settings import MappingSettings
from tasks.simulated_set import SHARD, SimulatedSet
from tasks.trainer.phase import Assessment, Batch, Phase
from tasks.trainer.stream import Share, Stream

CROP = 80
FLUID_WEIGHT, SCALP_WEIGHT = 0.4, 0.1
"""Beside brain tissue."""
FRESH_NOISE = 0.04
"""At most this is added, over the root mean square of the scan, so that no sample is seen twice."""
CALIBRATION_SAMPLES = 200
FAMILIAR_SAMPLES = 2000


def _half_turned(images: Tensor) -> Tensor:
    """About the centre at N // 2, as conjugating k-space turns them."""
    return images.flip(-2, -1).roll((1, 1), (-2, -1))


def _read_shard(
    data: SimulatedSet, shards: list[np.ndarray], maps: tuple[str, ...], number: int, piece: int
) -> dict[str, np.ndarray]:
    return {name: data.read(name, shards[number]) for name in ("kspace", "brain", *maps)}


def _with_fresh_noise(batch: Batch, rng: np.random.Generator, generator: torch.Generator) -> Batch:
    kspace, *rest = batch
    power = torch.view_as_real(kspace).square().mean((1, 2, 3, 4)).view(-1, 1, 1, 1)
    sizes = FRESH_NOISE * (2 * power).sqrt() * torch.rand(power.shape, generator=generator, device=kspace.device) ** 2
    noise = torch.randn(kspace.shape, generator=generator, dtype=kspace.dtype, device=kspace.device)
    return [kspace + sizes * noise, *rest]


class MappingBatches:
    def __init__(self, data: SimulatedSet, indices: np.ndarray, maps: tuple[str, ...], share: Share) -> None:
        shards = np.split(indices, np.flatnonzero(np.diff(indices // SHARD)) + 1)
        self._shards = Stream(partial(_read_shard, data, shards, maps), len(shards), share, 4 * SHARD)

    def _draw(self, shard: dict[str, np.ndarray], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A scan, and its log times with their weight."""
        pick = rng.integers(len(shard["brain"]))
        kspace, brain, *maps = (torch.from_numpy(values[pick]) for values in shard.values())
        times = torch.stack(maps).float()
        weight = torch.where(times[:1] < 2 * TISSUE_LIMIT, 1, FLUID_WEIGHT).where(brain, SCALP_WEIGHT) * (times[:1] > 0)
        labels = torch.cat([to_logs(times), weight])
        return (kspace.conj().resolve_conj(), _half_turned(labels)) if rng.random() < 0.5 else (kspace, labels)

    def scans(self, step: int, rng: np.random.Generator) -> tuple[Tensor, np.ndarray, Tensor, Tensor]:
        """Whole scans, and their labels around a random voxel of tissue."""
        kspace, labels = map(
            torch.stack, zip(*(self._draw(shard, rng) for shard in self._shards.parts(step)), strict=True)
        )
        matrix, weights = np.array(labels.shape[-2:]), labels[:, -1].numpy()
        shape = np.minimum(matrix, CROP)
        centres = np.array([np.divmod(rng.choice(np.flatnonzero(w == w.max())), matrix[1]) for w in weights])
        corners = np.clip(centres - shape // 2, 0, matrix - shape)
        labels = cropped(labels, corners, shape.tolist())
        return kspace, corners, labels[:, :-1], labels[:, -1:]

    def masked_maps(self, step: int, rng: np.random.Generator) -> list[Tensor]:
        *_, logs, weight = self.scans(step, rng)
        return [logs, weight, patch_mask(logs.shape, torch.Generator().manual_seed(int(rng.integers(2**62))))]


@dataclass(frozen=True)
class MappingTask:
    settings: MappingSettings
    data: SimulatedSet

    def examples(self) -> int:
        return len(self.data.indices(held_out=False))

    def phases(self, model: Mapper, share: Share) -> list[Phase]:
        training = MappingBatches(self.data, self.data.indices(held_out=False), model.maps, share)
        held_out = self.data.indices(held_out=True)[:CALIBRATION_SAMPLES]
        validation = MappingBatches(self.data, held_out, model.maps, share.for_validation(CALIBRATION_SAMPLES // SHARD))
        mapping = Phase(
            name="mapping",
            until=1.0,
            objective=MappingLoss(model),
            batches=training.scans,
            augment=_with_fresh_noise,
            validation=validation.scans if len(held_out) else None,
        )
        if not self.settings.pretrain or self.settings.start_from:
            return [mapping]
        return [
            Phase("pre-training", self.settings.pretrain_share, MaskedPretraining(model), training.masked_maps),
            mapping,
        ]

    def calibrate(self, model: Mapper) -> None:
        """What training scans look like, and how wide an interval has to be to hold the truth as often as it says."""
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

    def assess(self, model: Mapper) -> Assessment:
        held_out, seen = (self.data.indices(side)[:CALIBRATION_SAMPLES] for side in (True, False))
        rows = score_maps(model, self.data, held_out if len(held_out) else seen[:SHARD])
        names = ("voxel_error", "region_error", "bias")
        scores = {f"{row['map']}_{row['method']}_{name}": row[name] for row in rows for name in names}
        is_better = all(
            scores[f"{name}_network_region_error"] < scores[f"{name}_echo-fit_region_error"] for name in model.maps
        )
        picture = samples_sheet(model, self.data, np.concatenate([held_out, seen]))
        return Assessment("a plain fit to the echoes", is_better, scores if len(held_out) else {}, picture)
