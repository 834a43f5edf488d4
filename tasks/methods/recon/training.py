"""Training batches for the reconstruction, under-sampled as they are drawn."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from infra.storage import Location
from models.metrics import psnr
from models.recon.augmentation import PATCH, Anatomy, training_patch, with_decoys
from models.recon.network import ReconLoss, Reconstructor, low_pass
from models.recon.sampling import central_band
from models.recon.volumes import keep_measured_band, reconstruct
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.settings import PreprocessSettings
from tasks.methods.recon.settings import ReconSettings
from tasks.pictures.exam import exam_sheet
from tasks.trainer.crops import ExamCrops
from tasks.trainer.phase import Assessment, Batch, Batches, Phase
from tasks.trainer.stream import Share

CROP = (192, 192)
RATIO_SPREAD = (0.85, 1.1)
DECOY_SHARE = 0.25


@dataclass(frozen=True)
class ReconTask:
    settings: ReconSettings
    preprocess: PreprocessSettings
    training: tuple[Location, ...]
    validation: tuple[Location, ...]

    def examples(self) -> int:
        return sum(int(PreparedExam.open(exam).read("mask").any((1, 2)).sum()) for exam in self.training)

    def _batches(self, exams: tuple[Location, ...], share: Share) -> Batches:
        crops = ExamCrops(exams, self.settings.slices, share)
        return partial(crops.around_brain_voxels, size=CROP) if self.settings.augment else crops.whole_slices

    def _patches(self, batch: Batch, rng: np.random.Generator, generator: torch.Generator) -> Batch:
        crops, spacings = batch
        band = central_band(PATCH, self.preprocess.ratio * rng.uniform(*RATIO_SPREAD), self.preprocess.box)
        centre, patches = np.array([crops.shape[2:]]) // 2, []
        for crop, spacing in zip(crops.cpu(), spacings, strict=True):
            thick = np.array([max(spacing[0], 1.31 * spacing.min()), *spacing[1:]])  # A crop has only its own plane.
            patches.append(training_patch(Anatomy(crop, centre, thick), self.settings.slices, band, rng))
        t1, fast, t2, weight = torch.stack(patches, 1)
        repeated = range(math.ceil(DECOY_SHARE * len(crops)) if self.settings.caution else 0)
        t1 = torch.stack([*t1, *(with_decoys(t1[n], weight[n], rng) for n in repeated)])
        return t1.to(crops.device), fast.to(crops.device), band, t2.to(crops.device), weight.to(crops.device)

    def _mirrored(self, batch: Batch, rng: np.random.Generator, generator: torch.Generator) -> Batch:
        t1, t2, _ = torch.stack([window.flip(2) if rng.random() < 0.5 else window for window in batch[0].float()], 1)
        band = central_band(t2.shape, self.preprocess.ratio, self.preprocess.box)
        return t1, low_pass(t2, band).abs(), band, t2, 1.0

    def phases(self, model: Reconstructor, share: Share) -> list[Phase]:
        held_out = len(self.validation)
        phase = Phase(
            name="reconstruction",
            until=1.0,
            objective=ReconLoss(model, self.settings.caution),
            batches=self._batches(self.training, share),
            augment=self._patches if self.settings.augment else self._mirrored,
            validation=self._batches(self.validation, share.for_validation(held_out)) if held_out else None,
            validation_steps=share.validation_steps(held_out),
        )
        return [phase]

    def calibrate(self, model: Reconstructor) -> None:
        """A reconstruction carries only its weights."""

    def assess(self, model: Reconstructor) -> Assessment:
        gains, picture = [], b""
        for exam in map(PreparedExam.open, self.validation or self.training[:1]):
            fast, truth, brain = exam.levelled("fast"), exam.levelled("t2"), exam.read("mask")
            result = reconstruct(model, exam.levelled("t1"), fast, exam.band)
            if model.spec.keeps_band and self.preprocess.recipe == "default":
                keep_measured_band(result, fast, exam.band)
            gains.append(psnr(result.clip(0), truth, brain) - psnr(fast, truth, brain))
            picture = picture or exam_sheet(exam, {"Fast T2w": fast, "Result": result}, truth)
        gain = float(np.mean(gains))
        return Assessment("zero-filling", gain > 0, {"validation_gain_db": gain} if self.validation else {}, picture)
