"""Training batches for the mapping, from a simulated set."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from infra.storage import locate
from models.mapping.network import COVERAGE, FLUID_WEIGHT, SCALP_WEIGHT, Mapper, MappingLoss, cropped, to_logs
from models.mapping.pretraining import MaskedPretraining, patch_mask
from models.mapping.slices import map_slices
from models.metrics import TISSUE_LIMIT
from tasks.methods.mapping.scoring import score_maps
from tasks.methods.mapping.settings import MappingSettings
from tasks.methods.mapping.unseen import read_labelled
from tasks.simulated_set import SHARD, SimulatedSet, open_simulated_set
from tasks.trainer.phase import Assessment, Batch, Phase
from tasks.trainer.stream import Share, Stream

CROP = 80
FRESH_NOISE = 0.04
"""Noise of up to this share of a scan's root mean square is added at each step, so that no sample is seen twice."""
CALIBRATION_SAMPLES = 200
REFINED_CALIBRATION_SAMPLES = 40
"""A model that refines its maps takes a second for each, and so is calibrated and assessed on fewer."""
FAMILIAR_SAMPLES = 2000
"""This many training scans are used to learn what a familiar scan looks like."""


def _half_turned(images: Tensor) -> Tensor:
    """Turn images by 180 degrees about their centre at N // 2, which is what conjugating their k-space does."""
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


def _samples_to_map(model: Mapper) -> int:
    return REFINED_CALIBRATION_SAMPLES if model.spec.refinement_steps else CALIBRATION_SAMPLES


class MappingBatches:
    """Draws one worker's batches from some of the samples of a set, reading a few shards at a time."""

    def __init__(self, data: SimulatedSet, indices: np.ndarray, maps: tuple[str, ...], share: Share) -> None:
        shards = np.split(indices, np.flatnonzero(np.diff(indices // SHARD)) + 1)
        self._shards = Stream(partial(_read_shard, data, shards, maps), len(shards), share, 4 * SHARD)

    def _draw(self, shard: dict[str, np.ndarray], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return a random scan of a shard, and its log times stacked with their weight in the loss."""
        pick = rng.integers(len(shard["brain"]))
        kspace, brain, *maps = (torch.from_numpy(values[pick]) for values in shard.values())
        times = torch.stack(maps).float()
        weight = torch.where(times[:1] < 2 * TISSUE_LIMIT, 1, FLUID_WEIGHT).where(brain, SCALP_WEIGHT) * (times[:1] > 0)
        labels = torch.cat([to_logs(times), weight])
        return (kspace.conj().resolve_conj(), _half_turned(labels)) if rng.random() < 0.5 else (kspace, labels)

    def scans(self, step: int, rng: np.random.Generator) -> tuple[Tensor, np.ndarray, Tensor, Tensor]:
        """Return whole scans, the corner of a window around a random voxel of tissue, and its labels and weight."""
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
        if self.settings.pretrain_data:
            other = open_simulated_set(locate(self.settings.pretrain_data))
            training = MappingBatches(other, np.arange(other.samples), model.maps, share)
        return [
            Phase("pre-training", self.settings.pretrain_share, MaskedPretraining(model), training.masked_maps),
            mapping,
        ]

    def calibrate(self, model: Mapper) -> None:
        """Measure what the training scans look like, and how wide an interval must be to hold 90% of the truth."""
        seen, unseen = (self.data.indices(held_out) for held_out in (False, True))
        parts = np.array_split(seen[:FAMILIAR_SAMPLES], -(-len(seen[:FAMILIAR_SAMPLES]) // SHARD))
        scans = (torch.from_numpy(self.data.read("kspace", part)).to(model.backbone.device) for part in parts)
        model.familiarity.fit(torch.cat([model.familiarity.traits(each) for each in scans]))
        indices = (unseen if len(unseen) else seen)[: _samples_to_map(model)]
        maps, widths, *_ = map_slices(model, self.data.read("kspace", indices))
        for number, name in enumerate(model.maps):
            truth, estimate = self.data.read(name, indices), maps[:, number]
            tissue = self.data.read("brain", indices) & (truth < TISSUE_LIMIT) & (estimate > 0)
            if tissue.any():
                needed = np.abs(estimate - truth)[tissue] / widths[:, number][tissue]
                model.spread_scale[number] *= float(np.quantile(needed, COVERAGE))

    def assess(self, model: Mapper) -> Assessment:
        held_out, seen = (self.data.indices(side)[: _samples_to_map(model)] for side in (True, False))
        rows, picture = score_maps(model, read_labelled(self.data, held_out if len(held_out) else seen[:SHARD]))
        names = ("voxel_error", "region_error", "bias")
        scores = {f"{row['map']}_{row['method']}_{name}": row[name] for row in rows for name in names}
        is_better = all(
            scores[f"{name}_network_region_error"] < scores[f"{name}_echo-fit_region_error"] for name in model.maps
        )
        return Assessment("a plain fit to the echoes", is_better, scores if len(held_out) else {}, picture)
