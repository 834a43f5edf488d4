"""The training on raw k-space: `recon`'s patches are scanned with simulated coils, and full raw scans lose lines."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from infra.storage import Location
from models.raw.cascade import RawCascade, Solution
from models.raw.encoding import linear_sense
from models.raw.loss import StripLoss
from models.raw.simulation import Examples, measured_examples, simulated_examples
from models.recon.losses import COVERAGE
from tasks.methods.raw.settings import RawSettings
from tasks.methods.raw.strips import raw_strips
from tasks.pictures.drawing import Panel, sheet
from tasks.trainer.feeding import validation_batches
from tasks.trainer.phase import Assessment, Augment, Batch, Batches, Phase, Task
from tasks.trainer.stream import Share

MEASURED_SHARE = 0.5
"""If all exams are raw scans, this share of the steps takes their own coils. The others simulate coils for variety."""
ASSESSED_BATCHES = 48
"""Each batch has one pattern of lines and one number of coils, so a fair mean needs many."""


def _either(patches: Batches, strips: Batches, share: float, step: int, rng: np.random.Generator) -> Batch:
    return strips(step, rng) if rng.random() < share else patches(step, rng)


def _examples(cut: Augment, batch: Batch, rng: np.random.Generator, generator: torch.Generator) -> Batch:
    if isinstance(acquired := batch[-1], np.ndarray):
        return (measured_examples(tuple(batch[:-1]), acquired, rng, generator),)
    return (simulated_examples(cut(batch, rng, generator)[0], rng, generator),)


@dataclass(frozen=True)
class RawTask:
    settings: RawSettings
    patches: Task
    """The training of `recon` on all the exams, whose augmented patches of one slice this training takes over."""
    raw_training: tuple[Location, ...]
    raw_validation: tuple[Location, ...]
    raw_share: float
    """The share of the exams that are raw scans."""

    def examples(self) -> int:
        return self.patches.examples()

    def _mixed(self, patches: Batches, raw: tuple[Location, ...], share: Share) -> Batches:
        return partial(_either, patches, raw_strips(raw, share), MEASURED_SHARE * self.raw_share) if raw else patches

    def phases(self, model: RawCascade, share: Share) -> list[Phase]:
        (phase,) = self.patches.phases(model, share)
        held_out = share.for_validation(len(self.raw_validation))
        return [
            replace(
                phase,
                objective=StripLoss(model, self.settings.caution),
                batches=self._mixed(phase.batches, self.raw_training, share),
                augment=partial(_examples, phase.augment),
                validation=phase.validation and self._mixed(phase.validation, self.raw_validation, held_out),
            )
        ]

    def _phase(self, model: RawCascade) -> Phase:
        (phase,) = self.phases(model, Share(self.settings.seed, self.settings.batch))
        wanted = min(ASSESSED_BATCHES, self.settings.steps or ASSESSED_BATCHES)
        return replace(phase, validation_steps=max(phase.validation_steps, wanted))

    def _solved(self, model: RawCascade, phase: Phase) -> Iterator[tuple[Examples, Solution]]:
        for (examples,) in validation_batches(phase, model.device):
            yield examples, model(examples.measured, examples.t1[: len(examples.t2)])

    @torch.no_grad()
    def calibrate(self, model: RawCascade) -> None:
        """Scale the intervals so that they cover 90% of the brain in held-out strips, if there are any."""
        if (phase := self._phase(model)).validation:
            needed = [
                ((found.image.abs() - examples.full_scan).abs() / found.half_width)[examples.brain > 0][::5]
                for examples, found in self._solved(model, phase)
            ]
            model.calibration *= float(np.quantile(torch.cat(needed).cpu().numpy(), COVERAGE))

    @torch.no_grad()
    def assess(self, model: RawCascade) -> Assessment:
        """Compare the network with linear SENSE, on held-out strips or else on strips of the training data."""
        phase, gains, rows = self._phase(model), [], []
        for examples, found in self._solved(model, phase):
            images = (
                torch.stack([linear_sense(examples.measured).abs(), found.image.abs(), examples.t2]) * examples.brain
            )
            linear, network = (images[:2] - images[2]).square().sum((2, 3)) + 1e-9
            gains += (10 * (linear / network).log10())[examples.brain.any((1, 2))].tolist()
            planes = images[:, examples.brain.sum((1, 2)).argmax()].mT.cpu().numpy()
            rows.append([Panel(*each, 1.2) for each in zip(("Linear SENSE", "Result", "Truth"), planes, strict=True)])
        gain = float(np.mean(gains))
        scores = {"validation_gain_over_sense_db": gain} if phase.validation else {}
        return Assessment("linear SENSE", gain > 0, scores, sheet(rows[:3]))
