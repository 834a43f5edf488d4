"""Scores on full raw scans that are under-sampled, against the root sum of squares of all their lines."""

import numpy as np
import torch

from models.metrics import image_scores
from tasks.methods.bundle import Bundle
from tasks.methods.method import ScoreRows, Scores
from tasks.methods.raw.card import RawCard
from tasks.methods.raw.exam import RawExam, open_exam
from tasks.methods.raw.jobs import Case, RawJob
from tasks.methods.raw.result import Reconstruction, judged, picture, stacked
from tasks.quality import Judgement


@torch.inference_mode()
def compared(
    bundle: Bundle[RawCard], exam: RawExam, guide: np.ndarray | None
) -> tuple[np.ndarray, dict[str, Reconstruction]]:
    """Return linear SENSE, and the network's results without the T1w and then with it."""
    guides = {"network without T1w": None} | ({} if guide is None else {"network": guide})
    linear, slices = [], []
    with bundle.model() as model:
        for index in range(len(exam.scan)):
            problem = exam.problem(index, model.device)
            linear.append(problem.sense())
            slices.append([problem.reconstruct(model, None if t1 is None else t1[index]) for t1 in guides.values()])
    made = [stacked(exam, each) for each in zip(*slices, strict=True)]
    return np.stack(linear), dict(zip(guides, made, strict=True))


def score_scan(bundle: Bundle[RawCard], case: Case) -> Scores:
    rows: ScoreRows = []
    judgement, drawn, history, source = Judgement(), b"", bundle.card.training, case.pair.t2
    for undersampling in case.undersamplings:
        with open_exam(RawJob(case.pair, undersampling), bundle.card.preprocess) as exam:
            if not rows:  # Every pattern is scored within one mask.
                truth, mask = exam.root_sum_of_squares(whole=True), exam.mask
            fingerprints = exam.prepared.description.fingerprints
            linear, made = compared(bundle, exam, exam.t1)
            images = {"zero-filled": exam.root_sum_of_squares(), "linear SENSE": linear}
            images |= {name: each.image for name, each in made.items()}
            common = {
                "scan": source.stem(),
                "subject": source.entities["sub"],
                "trained_on": case.subject_key in history.subject_keys
                or not set(history.scan_fingerprints).isdisjoint(fingerprints),
                "region": "head" if exam.prepared.figures.mask == "head" else "brain",
                "pattern": undersampling.pattern,
                "nominal_ratio": undersampling.ratio,
            }
            for name, image in images.items():
                row = common | exam.sampling | {"method": name} | image_scores(image, truth, {"": mask})[""]
                if name in made:
                    row["coverage"] = float((np.abs(image - truth) <= made[name].half_width)[mask].mean())
                rows.append(row)
            last = list(made.values())[-1]
            judgement += judged(exam, last.figures)
            drawn = drawn or picture(exam, {"Linear SENSE": linear, "Result": last.image}, truth, last.half_width)
    return Scores(rows, drawn, judgement)
