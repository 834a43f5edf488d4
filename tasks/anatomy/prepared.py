"""A preprocessed exam, in memory or in the work area."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import nibabel as nib
import numpy as np
from pydantic import BaseModel

from infra.nifti import Geometry, make_image
from infra.storage import Location
from models.recon.sampling import Band, Sampling
from tasks.anatomy.acquisition import Acquisition
from tasks.anatomy.quality import AnatomyFigures
from tasks.cohort.volumes import Volume

ArrayName = Literal["t1", "fast", "t2", "mask", "gain"]


class ExamDescription(BaseModel):
    """All that is known of a prepared exam besides its arrays."""

    shape: tuple[int, int, int]
    affine: list[list[float]]
    """From the arrays' indices to RAS millimetres."""
    geometry: Geometry
    """The grid that results are written on, in the storage order of the T2w's file."""
    stripped: bool
    band: Band
    acquisition: Acquisition
    full_to_fast: list[list[float]] | None = None
    """For a real fast scan that has a full one beside it, the motion from the full scan's world to its own."""
    levels: dict[str, float]
    """The brightness of the brain in `t1` and in `fast`."""
    fingerprints: list[str]
    """The voxel fingerprints of the exam's images, by which a model knows the scans that it was trained on."""
    figures: AnatomyFigures


@dataclass(frozen=True)
class PreparedExam:
    """The arrays `t1`, `fast`, `mask`, `gain` and, from a full scan, `t2`, each indexed [slice, readout, phase].

    `fast` and `t2` times `gain` are in the scan's own units. Beside a real fast scan, `t2` is the full scan aligned
    and scaled to it. It is then not denoised, and it is zero where the full scan has no data.
    """

    description: ExamDescription
    read: Callable[[ArrayName], np.ndarray]
    """Returns a copy of one array."""

    @classmethod
    def in_memory(cls, description: ExamDescription, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(description, lambda name: arrays[name].copy())

    @classmethod
    def open(cls, location: Location) -> Self:
        """Open an exam in the work area. Its arrays are read when they are asked for."""
        from infra.arrays import Arrays

        stored = Arrays(location)
        return cls(ExamDescription.model_validate(stored.attributes), stored.read)

    @cached_property
    def grid(self) -> Volume:
        return Volume(np.broadcast_to(False, self.description.shape), np.array(self.description.affine))

    @property
    def band(self) -> Band:
        return self.description.band

    @property
    def sampling(self) -> Sampling:
        """The central lines that `fast` holds, free of the scanner's filter."""
        return Sampling.central(self.description.shape, lines=self.band[1], samples=self.band[0])

    @property
    def stripped(self) -> bool:
        return self.description.stripped

    @property
    def figures(self) -> AnatomyFigures:
        return self.description.figures

    def levelled(self, name: ArrayName) -> np.ndarray:
        """Return an array as the networks see it: with the brain near one, however it was normalised."""
        return self.read(name) / self.level(name)

    def level(self, name: ArrayName) -> np.float32:
        return np.float32(self.description.levels["t1" if name == "t1" else "fast"])

    def image(self, voxels: np.ndarray) -> nib.Nifti1Image:
        """Return an array on this exam's grid as an image that overlays the T2w's file."""
        geometry = self.description.geometry
        return make_image(Volume(voxels, self.grid.affine).viewed_like(np.array(geometry.affine)).voxels, geometry)
