"""What a Ray actor does with one scan. It loads the bundle on its first item and keeps it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from infra.errors import InputError
from infra.nifti import write_image
from tasks.bundle import Bundle
from tasks.cohort.scans import Scan
from tasks.derivatives import Derivatives
from tasks.preprocess.prepared import OpenExam, PreparedExam
from tasks.runner import Item, Produced

RATIO_TOLERANCE = 1.25
MAP_SUFFIXES = {"t2": "T2map", "t2star": "T2starmap"}


@dataclass(frozen=True)
class ModelUser:
    bundle: Bundle

    @cached_property
    def model(self) -> Any:
        return self.bundle.load()

    @property
    def provenance(self) -> dict[str, Any]:
        card = self.bundle.card
        return {"Model": {"Key": self.bundle.key, "WeightsSHA256": card["weights_sha256"], "Network": card["network"]}}

    def reconstruct(self, exam: OpenExam, source: Scan) -> tuple[np.ndarray, np.ndarray]:
        """The result and the zero-filled scan, in the scan's own units."""
        from models.engine import keep_measured_band, reconstruct

        fast, lines, trained = exam.levelled("fast"), exam.attributes["lines"], self.bundle.preprocess.ratio
        size = fast.shape[2]
        if not size / (lines + 2) / RATIO_TOLERANCE <= trained <= size / lines * RATIO_TOLERANCE:
            raise InputError(f"{source.location} holds {lines} of {size} lines, and the model is for 1 in {trained:g}")
        gain = exam.read("gain") * exam.level("fast")
        result = reconstruct(self.model, exam.levelled("t1"), fast, lines) * gain
        if self.bundle.card["keeps_band"] and self.bundle.preprocess.recipe == "default":
            result = keep_measured_band(result, fast * gain, lines)
        return np.maximum(result, 0), fast * gain


def _require_finite(values: np.ndarray, scan: Scan) -> None:
    if not np.isfinite(values).all():
        raise InputError(f"{scan.location}: the model gave values that are not finite")


@dataclass(frozen=True)
class Reconstruct(ModelUser):
    derivatives: Derivatives

    def __call__(self, item: Item[PreparedExam]) -> Produced:
        pair, exam = item.job.pair, item.job.open()
        result, _ = self.reconstruct(exam, pair.t2)
        _require_finite(result, pair.t2)
        stem = pair.t2.derivative("desc-recon_T2w")
        exam.export(result, self.derivatives.root / f"{stem}.nii.gz")
        metadata = {
            "SkullStripped": self.bundle.preprocess.recipe == "paper" or exam.stripped,
            "Retrospective": not pair.is_fast,
            "AcquisitionMatrixPE": exam.attributes["lines"],
            "Settings": self.bundle.card["preprocess"],
            "Quality": exam.attributes["figures"],
        }
        return Produced(self.derivatives.describe(stem, pair.scans, metadata | self.provenance))


def _on_grid(maps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Linear interpolation to another matrix over the same field of view."""
    for axis, size in zip((-2, -1), shape, strict=True):
        old = maps.shape[axis]
        positions = ((np.arange(size) - size // 2) * old / size + old // 2).clip(0, old - 1)
        weights = np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(old))).astype(np.float32)
        maps = np.moveaxis(np.moveaxis(maps, axis, -1) @ weights.T, -1, axis)
    return maps


@dataclass(frozen=True)
class Map(ModelUser):
    derivatives: Derivatives
    protocol_vouched: bool

    def __call__(self, item: Item[dict[str, Scan]]) -> Produced:
        from models.engine import map_slices
        from models.moled.orientation import EchoCheckError, check_echoes, oriented_kspace
        from tasks.infer.moled_scan import read_moled, require_protocol

        protocol, scan = self.model.spec.protocol, next(iter(item.job.values()))
        require_protocol(item.job, protocol, self.protocol_vouched)
        images, header = read_moled(item.job, protocol)
        try:
            orientation, positions = check_echoes(images, protocol)
        except EchoCheckError as error:
            raise InputError(f"{scan.location}: {error}") from None
        results = np.stack(map_slices(self.model, oriented_kspace(images, orientation, protocol)))
        _require_finite(results, scan)
        results = orientation.undo(_on_grid(results, orientation.apply(images[0]).shape[-2:]))
        common = {
            "Units": "s",
            "SkullStripped": False,
            "MOLEDProtocol": protocol.name,
            "Geometry": self.bundle.card["geometry"],
            "Quality": {"orientation": vars(orientation), "echo_positions": positions.tolist()},
            **self.provenance,
        }
        paths = []
        for description, volumes in zip(("recon", "uncertainty"), results, strict=True):
            for name, volume in zip(self.model.maps, volumes.transpose(1, 2, 3, 0), strict=True):
                stem = scan.derivative(f"desc-{description}_{MAP_SUFFIXES[name]}", without=("part", "echo", "desc"))
                write_image(self.derivatives.root / f"{stem}.nii.gz", volume, header.affine, header.units)
                metadata = common | ({"IncludesThroughSliceDephasing": True} if name == "t2star" else {})
                if description == "uncertainty":
                    metadata["Description"] = "Half the width of the 90% interval, as learnt on simulated scans"
                paths += self.derivatives.describe(stem, item.job.values(), metadata)
        return Produced(paths)
