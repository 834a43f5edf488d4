"""What a Ray actor does with one scan. It loads the bundle on its first item and keeps it.

An actor may hold two items, so that one's reading or writing overlaps the other's turn at the network.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from infra.environment import keep_freed_memory
from infra.errors import InputError
from infra.nifti import write_image
from models.recon.sampling import central_band
from tasks.anatomy.prepared import OpenExam, PreparedExam
from tasks.bundle import Bundle
from tasks.cohort.scans import Scan
from tasks.derivatives import Derivatives
from tasks.runner import Item, Produced

RATIO_TOLERANCE = 1.25
MAP_SUFFIXES = {"t2": "T2map", "t2star": "T2starmap"}
_TURN = threading.Lock()


@dataclass(frozen=True)
class ModelUser:
    bundle: Bundle

    @cached_property
    def _model(self) -> Any:
        keep_freed_memory()
        return self.bundle.load()

    @contextmanager
    def model(self) -> Iterator[Any]:
        with _TURN:
            yield self._model

    @property
    def provenance(self) -> dict[str, Any]:
        card = self.bundle.card
        return {"Model": {"Key": self.bundle.key, "WeightsSHA256": card["weights_sha256"], "Network": card["network"]}}

    def _require_sampling(self, exam: OpenExam, source: Scan) -> None:
        settings, shape = self.bundle.preprocess, exam.grid.voxels.shape[1:]
        for held, size, wanted in zip(exam.band, shape, central_band(shape, settings.ratio, settings.box), strict=True):
            if abs(held - wanted) > 2 and max(held / wanted, wanted / held) > RATIO_TOLERANCE:
                kind = "a central box" if settings.box else "central lines"
                raise InputError(
                    f"{source.location} holds {held} of {size} lines, "
                    f"and the model is for 1/{settings.ratio:g} of k-space as {kind}"
                )

    def reconstruct(self, exam: OpenExam, source: Scan) -> tuple[np.ndarray, np.ndarray]:
        """The result and the zero-filled scan, in the scan's own units."""
        from models.recon.volumes import keep_measured_band, reconstruct

        self._require_sampling(exam, source)
        t1, fast = exam.levelled("t1"), exam.levelled("fast")
        with self.model() as model:
            result = reconstruct(model, t1, fast, exam.band)
        gain = exam.read("gain") * exam.level("fast")
        result *= gain
        fast *= gain
        if self.bundle.card["keeps_band"] and self.bundle.preprocess.recipe == "default":
            keep_measured_band(result, fast, exam.band)
        _require_finite(result, source)
        return np.maximum(result, 0, out=result), fast


def _require_finite(values: np.ndarray, scan: Scan) -> None:
    if not np.isfinite(values).all():
        raise InputError(f"{scan.location}: the model gave values that are not finite")


@dataclass(frozen=True)
class Reconstruct(ModelUser):
    derivatives: Derivatives

    def __call__(self, item: Item[PreparedExam]) -> Produced:
        from tasks.pictures.exam import exam_sheet

        pair, exam = item.job.pair, item.job.open()
        result, fast = self.reconstruct(exam, pair.t2)
        stem = pair.t2.derivative("desc-recon_T2w")
        exam.export(result, self.derivatives.root / f"{stem}.nii.gz")
        metadata = {
            "SkullStripped": exam.stripped,
            "Retrospective": not pair.is_fast,
            "AcquisitionMatrixPE": exam.band[1],
            "Settings": self.bundle.card["preprocess"],
            "Quality": exam.attributes["figures"],
        }
        truth = None if pair.is_fast else exam.read("t2") * exam.read("gain")
        picture = self.derivatives.illustrate(stem, exam_sheet(exam, {"Fast T2w": fast, "Result": result}, truth))
        paths = self.derivatives.describe(stem, pair.scans, metadata | self.provenance)
        return Produced([*paths, picture], {"picture": picture})


def _on_grid(maps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Linear interpolation to another matrix over the same field of view."""
    for axis, size in zip((-2, -1), shape, strict=True):
        if (old := maps.shape[axis]) != size:
            positions = ((np.arange(size) - size // 2) * old / size + old // 2).clip(0, old - 1)
            weights = np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(old))).astype(np.float32)
            maps = np.moveaxis(np.moveaxis(maps, axis, -1) @ weights.T, -1, axis)
    return maps


@dataclass(frozen=True)
class Map(ModelUser):
    derivatives: Derivatives
    protocol_vouched: bool

    def _picture(self, kspace: np.ndarray, results: np.ndarray, novelty: np.ndarray, echoes: np.ndarray) -> bytes:
        """The slice with the most signal, and the least familiar one."""
        from tasks.pictures.drawing import sheet
        from tasks.pictures.moled import moled_row

        rows, (maps, widths) = [], results
        for level in dict.fromkeys([np.count_nonzero(maps, (1, 2, 3)).argmax(), novelty.argmax()]):
            shown: dict[str, np.ndarray] = {}
            for number, name in enumerate(self.bundle.card["maps"]):
                shown |= {name: maps[level, number], f"{name} uncertainty": widths[level, number]}
            rows.append(moled_row(kspace[level], shown, self.bundle.protocol.spacing_mm, echoes))
        return sheet(rows)

    def __call__(self, item: Item[dict[str, Scan]]) -> Produced:
        from models.mapping.orientation import EchoCheckError, check_echoes, oriented_kspace
        from models.mapping.slices import map_slices
        from tasks.methods.mapping.scan import read_moled, require_protocol

        protocol, scan = self.bundle.protocol, next(iter(item.job.values()))
        require_protocol(item.job, protocol, self.protocol_vouched)
        images, header = read_moled(item.job, protocol)
        try:
            orientation, positions = check_echoes(images, protocol)
        except EchoCheckError as error:
            raise InputError(f"{scan.location}: {error}") from None
        kspace = oriented_kspace(images, orientation, protocol)
        with self.model() as model:
            maps, widths, novelty = map_slices(model, kspace)
        _require_finite(results := np.stack([maps, widths]), scan)
        figures = {
            "novelty": float(novelty.max()),
            "relative_uncertainty": float(np.median(widths[maps > 0] / maps[maps > 0])),
        }
        found = {"orientation": vars(orientation), "echo_positions": positions.tolist()}
        common = {
            "Units": "s",
            "SkullStripped": False,
            "MOLEDProtocol": protocol.name,
            "Geometry": self.bundle.card["geometry"],
            "Quality": figures | found | {"novelty_by_slice": novelty.astype(float).round(2).tolist()},
            **self.provenance,
        }
        stems, paths = [], []
        stored = orientation.undo(_on_grid(results, orientation.apply(images[0]).shape[-2:]))
        for description, volumes in zip(("recon", "uncertainty"), stored, strict=True):
            for name, volume in zip(self.bundle.card["maps"], volumes.transpose(1, 2, 3, 0), strict=True):
                stems.append(scan.derivative(f"desc-{description}_{MAP_SUFFIXES[name]}", ("part", "echo", "desc")))
                write_image(
                    self.derivatives.root / f"{stems[-1]}.nii.gz", volume, header.affine, header.units, header.oriented
                )
                metadata = common | ({"IncludesThroughSliceDephasing": True} if name == "t2star" else {})
                if description == "uncertainty":
                    metadata["Description"] = "Half the width of the 90% interval, as learnt on simulated scans"
                paths += self.derivatives.describe(stems[-1], item.job.values(), metadata)
        picture = self.derivatives.illustrate(stems[0], self._picture(kspace, results, novelty, positions))
        return Produced([*paths, picture], figures | {"picture": picture})
