"""What a Dask worker does with one exam."""

from dataclasses import dataclass

import numpy as np

from infra.arrays import write_group
from infra.storage import Location
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.settings import PreprocessSettings
from tasks.cohort.pairing import Pair
from tasks.derivatives import Derivatives
from tasks.runner import Item, Produced


def store_path(item: Item[Pair]) -> str:
    """With the key in its name, a store that another run is reading is never written over."""
    return f"preprocess/{item.name}-{item.key}.zarr"


@dataclass(frozen=True)
class Prepare:
    work: Location
    settings: PreprocessSettings

    def __call__(self, item: Item[Pair]) -> Produced:
        from tasks.anatomy.recipe import prepare  # The driver need not load ITK and numba.

        prepared = prepare(item.job, self.settings)
        arrays, acquired = prepared.arrays, prepared.acquired
        # The paper's recipe cuts along the mask, and a mask of the head leaves the face in.
        cut_to_brain = self.settings.recipe == "paper" and prepared.figures["mask"] != "head"
        attributes = {
            "affine": acquired.volume.affine.tolist(),
            "stored_affine": acquired.stored_affine.tolist(),
            "units": acquired.units,
            "stripped": cut_to_brain or prepared.figures["stripped"],
            "band": prepared.band,
            "levels": {name: float(np.percentile(arrays[name][arrays["mask"]], 99)) or 1.0 for name in ("t1", "fast")},
            "figures": prepared.figures,
        }
        write_group(self.work / store_path(item), arrays, attributes)
        return Produced([store_path(item)], prepared.figures)


@dataclass(frozen=True)
class Export:
    derivatives: Derivatives
    settings: PreprocessSettings

    def __call__(self, item: Item[PreparedExam]) -> Produced:
        from tasks.pictures.exam import exam_sheet

        pair, exam = item.job.pair, item.job.open()
        image = {
            "SkullStripped": exam.stripped,
            "Settings": self.settings.model_dump(mode="json"),
            "Quality": exam.attributes["figures"],
        }
        outputs = {
            "t1": ("desc-preproc_T1w", image),
            "fast" if pair.is_fast else "t2": ("desc-preproc_T2w", image),
            "mask": ("desc-brain_mask", {"Type": "Brain"}),
        }
        paths = []
        for name, (ending, metadata) in outputs.items():
            stem = pair.t2.derivative(ending)
            exam.export(exam.read(name), self.derivatives.root / f"{stem}.nii.gz")
            paths += self.derivatives.describe(stem, pair.scans, metadata)
        picture = self.derivatives.illustrate(pair.t2.derivative("desc-preproc"), exam_sheet(exam, {}))
        return Produced([*paths, picture], {"picture": picture})
