"""Training batches for the reconstruction, under-sampled as they are drawn."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from infra.storage import Location
from models.metrics import psnr
from models.recon.augmentation import PATCH, Anatomy, training_patch, with_decoys
from models.recon.network import ReconLoss, Reconstructor, low_pass
from models.recon.sampling import central_band
from models.recon.volumes import reconstruct
from tasks.anatomy.prepared import OpenExam
from tasks.anatomy.settings import PreprocessSettings
from tasks.methods.recon.settings import ReconSettings
from tasks.pictures.exam import exam_sheet
from tasks.trainer.phase import Phase
from tasks.trainer.pool import Pool

EXAMS_IN_MEMORY = 12
RATIO_SPREAD = (0.85, 1.1)
DECOY_SHARE = 0.25


class ReconBatches:
    def __init__(self, task: "ReconTask", exams: tuple[Location, ...], rank: int) -> None:
        self._settings, self._preprocess, self._exams = task.settings, task.preprocess, exams
        self._pool = Pool(self._load, len(exams), EXAMS_IN_MEMORY, 50, [task.settings.seed, rank])

    def _load(self, number: int) -> Anatomy:
        exam = OpenExam(self._exams[number])
        mask = exam.read("mask")
        volumes = torch.from_numpy(np.stack([exam.levelled("t1"), exam.levelled("t2"), mask], dtype=np.float16))
        brain = np.column_stack(np.unravel_index(np.flatnonzero(mask)[::11], mask.shape))
        return Anatomy(volumes, brain, exam.grid.spacing)

    def patches(self, step: int, rng: np.random.Generator) -> tuple[Tensor, ...]:
        band = central_band(PATCH, self._preprocess.ratio * rng.uniform(*RATIO_SPREAD), self._preprocess.box)
        slices, count = self._settings.slices, self._settings.batch
        patches = [training_patch(self._pool.draw(step, rng), slices, band, rng) for _ in range(count)]
        t1, fast, t2, weight = torch.stack(patches, 1)
        repeated = range(math.ceil(DECOY_SHARE * count) if self._settings.caution else 0)
        return (
            torch.stack([*t1, *(with_decoys(t1[n], weight[n], rng) for n in repeated)]),
            fast,
            torch.tensor(band),
            t2,
            weight,
        )

    def whole_slices(self, step: int, rng: np.random.Generator) -> tuple[Tensor, ...]:
        anatomy = self._pool.draw(step, rng)
        centres = rng.choice(np.unique(anatomy.brain[:, 0]), self._settings.batch)
        windows = [anatomy.window(centre, self._settings.slices) for centre in centres]
        t1, t2, _ = torch.stack([window.flip(2) if rng.random() < 0.5 else window for window in windows], 1)
        band = central_band(t2.shape, self._preprocess.ratio, self._preprocess.box)
        return t1, low_pass(t2, band).abs(), torch.tensor(band), t2, torch.ones(())


@dataclass(frozen=True)
class ReconTask:
    settings: ReconSettings
    preprocess: PreprocessSettings
    training: tuple[Location, ...]
    validation: tuple[Location, ...]

    def examples(self) -> int:
        return sum(int(OpenExam(exam).read("mask").any((1, 2)).sum()) for exam in self.training)

    def phases(self, model: nn.Module, rank: int) -> list[Phase]:
        assert isinstance(model, Reconstructor)
        sources = [ReconBatches(self, exams, rank) for exams in (self.training, self.validation) if exams]
        batches = [each.patches if self.settings.augment else each.whole_slices for each in sources]
        return [Phase("reconstruction", 1.0, ReconLoss(model, self.settings.caution), *batches)]

    def calibrate(self, model: nn.Module) -> None:
        """A reconstruction carries only its weights."""

    def scores(self, model: nn.Module) -> dict[str, float]:
        assert isinstance(model, Reconstructor)
        gains = []
        for exam in map(OpenExam, self.validation[:EXAMS_IN_MEMORY]):
            fast, truth, brain = exam.levelled("fast"), exam.levelled("t2"), exam.read("mask")
            result = reconstruct(model, exam.levelled("t1"), fast, exam.band)
            gains.append(psnr(result, truth, brain) - psnr(fast, truth, brain))
        return {"validation_gain_db": float(np.mean(gains))} if gains else {}

    def picture(self, model: nn.Module) -> bytes:
        assert isinstance(model, Reconstructor)
        exam = OpenExam((self.validation or self.training)[0])
        t1, fast, truth = (exam.levelled(name) for name in ("t1", "fast", "t2"))
        result = reconstruct(model, t1, fast, exam.band)
        return exam_sheet(exam, {"Fast T2w": fast, "Result": result}, truth)
