"""A preprocessed exam in the work area."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from infra.arrays import Arrays
from infra.nifti import write_image
from infra.storage import Location
from models.recon.sampling import Band
from tasks.cohort.pairing import Pair
from tasks.cohort.volumes import Volume


@dataclass(frozen=True)
class PreparedExam:
    name: str
    key: str
    pair: Pair
    location: Location

    @property
    def subject(self) -> str:
        return self.pair.t2.entities["sub"]

    def open(self) -> "OpenExam":
        return OpenExam(self.location)


class OpenExam(Arrays):
    """Arrays `t1`, `fast`, `mask`, `gain` and, from a full scan, `t2`; all [slice, readout, phase]."""

    @cached_property
    def grid(self) -> Volume:
        shape = self.array("mask").shape
        return Volume(np.broadcast_to(False, shape), np.array(self.attributes["affine"]))

    @property
    def band(self) -> Band:
        readout, phase = self.attributes["band"]
        return readout, phase

    @property
    def stripped(self) -> bool:
        return bool(self.attributes["stripped"])

    def levelled(self, name: str) -> np.ndarray:
        """As the networks see it: with the brain near one, however it was normalised."""
        return self.read(name) / self.level(name)

    def level(self, name: str) -> np.float32:
        return np.float32(self.attributes["levels"]["t1" if name == "t1" else "fast"])

    def export(self, voxels: np.ndarray, location: Location) -> None:
        """Write an array of this exam in the storage order of its T2w file."""
        affine = np.array(self.attributes["stored_affine"])
        write_image(
            location, self.grid.with_voxels(voxels).viewed_like(affine).voxels, affine, self.attributes["units"]
        )
