"""The training of a reconstruction. Full exams are under-sampled as their patches are drawn."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from infra.storage import Location
from models.metrics import psnr
from models.recon.augmentation import CROP, PATCH, Patches, training_patches
from models.recon.cascade import Cascade
from models.recon.losses import COVERAGE, PatchLoss, SliceLoss
from models.recon.ratios import draw_ratio
from models.recon.sampling import Sampling
from models.recon.volumes import ReconModel
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.settings import PreprocessSettings
from tasks.methods.recon.inference import reconstruct_exam
from tasks.methods.recon.label_maps import painted_crops
from tasks.methods.recon.settings import ReconSettings
from tasks.pictures.exam import exam_sample
from tasks.trainer.crops import Crops, ExamCrops
from tasks.trainer.phase import Assessment, Batch, Batches, Phase
from tasks.trainer.stream import Share

RATIO_SPREAD = (0.85, 1.1)
"""A network for one ratio is trained within these factors of it, since a number of lines is whole."""
DECOY_SHARE = 1 / 6
PAINTED_SHARE = 1 / 3
CALIBRATION_EXAMS = 8
CALIBRATION_VOXELS = 20_000
"""Each exam weighs in with this many voxels, whatever its resolution."""
REMOVED_NOISE = 0.85
"""Intervals are for a full scan with its noise. A denoised T2w errs alike once it gets this share of its noise back."""


def _mixed_crops(sources: list[Crops], step: int, rng: np.random.Generator) -> Batch:
    crops, spacings = zip(*(source.around_brain_voxels(step, rng, CROP) for source in sources), strict=True)
    order = rng.permutation(sum(map(len, crops)))  # The first ones get decoys.
    return torch.cat(crops)[order], torch.from_numpy(np.concatenate(spacings)[order])


@dataclass(frozen=True)
class ReconTask:
    settings: ReconSettings
    preprocess: PreprocessSettings
    training: tuple[Location, ...]
    validation: tuple[Location, ...]
    label_maps: tuple[Location, ...] = ()
    validation_label_maps: tuple[Location, ...] = ()

    def examples(self) -> int:
        return sum(int(PreparedExam.open(exam).read("mask").any((1, 2)).sum()) for exam in self.training)

    def _batches(self, exams: tuple[Location, ...], label_maps: tuple[Location, ...], share: Share) -> Batches:
        depth = self.settings.slices
        if not self.settings.augment:
            return ExamCrops(exams, depth, share).whole_slices
        painted = (round(PAINTED_SHARE * share.batch) if exams else share.batch) if label_maps else 0
        sources = [painted_crops(label_maps, depth, replace(share, batch=painted))] if painted else []
        if exams:
            sources.append(ExamCrops(exams, depth, replace(share, batch=share.batch - painted)))
        return partial(_mixed_crops, sources)

    def _patches(
        self, any_ratio: bool, batch: Batch, rng: np.random.Generator, generator: torch.Generator
    ) -> tuple[Patches, Sampling]:
        crops, spacing_mm = batch
        ratio = draw_ratio(rng) if any_ratio else self.preprocess.ratio * rng.uniform(*RATIO_SPREAD)
        sampling = Sampling.at_ratio(PATCH, ratio, self.preprocess.box)
        decoyed = math.ceil(DECOY_SHARE * len(crops)) if self.settings.caution else 0
        return training_patches(crops, spacing_mm, sampling, decoyed, generator), sampling

    def _mirrored_slices(self, batch: Batch, rng: np.random.Generator, generator: torch.Generator) -> Batch:
        t1, t2, _ = torch.stack([window.flip(2) if rng.random() < 0.5 else window for window in batch[0].float()], 1)
        return t1, t2, Sampling.at_ratio(t2.shape, self.preprocess.ratio, self.preprocess.box)

    def phases(self, model: ReconModel, share: Share) -> list[Phase]:
        held_out = len(self.validation) + len(self.validation_label_maps)
        validation = self._batches(self.validation, self.validation_label_maps, share.for_validation(held_out))
        augments = self.settings.augment
        phase = Phase(
            name="reconstruction",
            until=1.0,
            objective=PatchLoss(model, self.settings.caution) if augments else SliceLoss(model),
            batches=self._batches(self.training, self.label_maps, share),
            augment=partial(self._patches, isinstance(model, Cascade)) if augments else self._mirrored_slices,
            validation=validation if held_out else None,
            validation_steps=share.validation_steps(held_out),
        )
        return [phase]

    def calibrate(self, model: ReconModel) -> None:
        """Scale the intervals to cover 90% of the brain in the held-out exams, or else in some training exams."""
        if not isinstance(model, Cascade):
            return
        needed, rng = [], np.random.default_rng(0)
        for exam in map(PreparedExam.open, self.validation or self.training[:CALIBRATION_EXAMS]):
            result, brain = reconstruct_exam(model, exam, self.preprocess.recipe == "default"), exam.read("mask")
            assert result.half_width is not None
            truth = (exam.read("t2") * exam.read("gain"))[brain]
            truth += rng.normal(0, REMOVED_NOISE * (exam.figures.T2w_noise or 0) * np.median(truth), len(truth))
            ratios = np.abs(result.image[brain] - truth) / result.half_width[brain].clip(1e-30)
            needed.append(rng.choice(ratios, CALIBRATION_VOXELS))
        model.calibration *= float(np.quantile(needed, COVERAGE))

    def assess(self, model: ReconModel) -> Assessment:
        """Reconstruct every held-out exam as `infer` does, or one training exam if none is held out."""
        keeps_band = self.settings.keep_band and self.preprocess.recipe == "default"
        gains, picture = [], b""
        for exam in map(PreparedExam.open, self.validation or self.training[:1]):
            result = reconstruct_exam(model, exam, keeps_band)
            truth, brain = exam.read("t2") * exam.read("gain"), exam.read("mask")
            gains.append(psnr(result.image, truth, brain) - psnr(result.zero_filled, truth, brain))
            picture = picture or exam_sample(exam, {"Fast T2w": result.zero_filled, "Result": result.image}, truth)
        gain = float(np.mean(gains))
        return Assessment("zero-filling", gain > 0, {"validation_gain_db": gain} if self.validation else {}, picture)
