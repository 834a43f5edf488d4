"""Scores of a reconstruction bundle on fully sampled exams."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from infra.errors import InputError
from infra.nifti import read_image
from infra.storage import Location
from tasks.anatomy.prepared import OpenExam, PreparedExam
from tasks.cohort.volumes import Volume, read_anatomy
from tasks.infer.actors import ModelUser
from tasks.runner import Item, Produced

_LESIONS = re.compile(r"(?:.*/)?(sub-[^_/]+(?:_ses-[^_/]+)?)_[^/]*(?i:lesion)[^/]*\.nii(?:\.gz)?")
STRIPPED_FLOOR = 0.02
"""Of the peak. In a stripped image, the brain is whatever is brighter."""


@dataclass(frozen=True)
class Case:
    exam: PreparedExam
    lesions: dict[Location, str]
    """Masks, with their identities."""


def lesion_masks(root: Location) -> dict[str, dict[Location, str]]:
    """By exam."""
    found: dict[str, dict[Location, str]] = defaultdict(dict)
    for path, identity in sorted(root.files(lambda folder: "/." not in f"/{folder}" and ".zarr" not in folder).items()):
        if match := _LESIONS.fullmatch(path):
            found[match[1]][root / path] = identity
    return found


def _lesions(case: Case, exam: OpenExam) -> np.ndarray:
    if len(case.lesions) > 1:
        raise InputError(f"several lesion masks for one exam: {', '.join(map(str, case.lesions))}; give --lesions")
    for location in case.lesions:
        voxels, header = read_image(location)
        if voxels.ndim != 3 or not (
            mask := Volume(voxels > 0, header.affine).viewed_like(exam.grid.affine)
        ).shares_grid(exam.grid):
            raise InputError(f"{location} is not on the grid of {case.exam.pair.t2.location.name}")
        return mask.voxels
    return np.zeros(exam.grid.voxels.shape, bool)


@dataclass(frozen=True)
class ScoreExam(ModelUser):
    out: Location
    folder: str = "figures"

    def __call__(self, item: Item[Case]) -> Produced:
        from models.metrics import image_scores
        from tasks.pictures.exam import exam_sheet

        case, exam, source = item.job, item.job.exam.open(), item.job.exam.pair.t2
        result, zero_filled = self.reconstruct(exam, source)
        if self.bundle.preprocess.recipe == "paper":
            truth = exam.read("t2") * exam.read("gain")
        else:
            truth = read_anatomy(source.location)[0].arranged_like(exam.grid.affine).voxels
        brain = truth > STRIPPED_FLOOR * truth.max() if exam.stripped else exam.read("mask")
        regions = {"brain": brain, "whole": np.ones_like(brain), "lesions": _lesions(case, exam)}
        trained_on = case.exam.pair.fingerprint in self.bundle.card["training"]["exam_keys"]
        scores = {
            "network": image_scores(result, truth, regions),
            "zero-filled": image_scores(zero_filled, truth, regions),
        }
        rows = [
            {
                "scan": case.exam.name,
                "subject": case.exam.subject,
                "trained_on": trained_on,
                "method": method,
                "region": region,
            }
            | scores[method][region]
            for region in scores["network"]
            for method in scores
        ]
        picture = f"{self.folder}/{case.exam.name}_scores.jpg"
        (self.out / picture).write(exam_sheet(exam, {"Zero-filled": zero_filled, "Result": result}, truth))
        gain = scores["network"]["brain"]["psnr_db"] - scores["zero-filled"]["brain"]["psnr_db"]
        return Produced([picture], {"rows": rows, "picture": picture, "gain_db": gain})
