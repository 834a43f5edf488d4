"""The calls that apply a model to one exam."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quickmri._errors import QuickmriError, public_call

if TYPE_CHECKING:
    from nibabel import Nifti1Image

    from tasks.cohort.loose_scans import GivenImage
    from tasks.methods.bundle import Bundle
    from tasks.methods.method import Result


@dataclass(frozen=True)
class _Outcome:
    images: dict[str, Nifti1Image]
    """Every image that `quickmri infer` would write, by the ending of its name, such as `desc-recon_T2w`."""
    sidecar: dict[str, Any]
    """What the sidecar of the main result would say."""
    doubts: list[str]
    """Why the result may be wrong, in words. It is empty for a sound exam."""

    @property
    def quality(self) -> dict[str, Any]:
        """The quality figures by name."""
        return dict(self.sidecar["Quality"])


class Reconstruction(_Outcome):
    """A reconstructed T2w. Its images overlay the fast scan, and have its units."""

    @property
    def image(self) -> Nifti1Image:
        return self.images["desc-recon_T2w"]

    @property
    def uncertainty(self) -> Nifti1Image | None:
        """Half the width of a 90% interval, if the model gives one."""
        return self.images.get("desc-uncertainty_T2w")


class RelaxationMaps(_Outcome):
    """The maps of a MOLED scan, in seconds and on its grid. A map that its protocol does not encode is None."""

    @property
    def t2(self) -> Nifti1Image | None:
        return self.images.get("desc-recon_T2map")

    @property
    def t2star(self) -> Nifti1Image | None:
        return self.images.get("desc-recon_T2starmap")

    @property
    def t2_uncertainty(self) -> Nifti1Image | None:
        return self.images.get("desc-uncertainty_T2map")

    @property
    def t2star_uncertainty(self) -> Nifti1Image | None:
        return self.images.get("desc-uncertainty_T2starmap")

    @property
    def valid_mask(self) -> Nifti1Image:
        return next(image for ending, image in self.images.items() if ending.endswith("desc-valid_mask"))


def _fields(result: Result) -> tuple[dict[str, Nifti1Image], dict[str, Any], list[str]]:
    images = {ending: each.image for ending, each in result.images.items()}
    return images, dict(next(iter(result.images.values())).metadata), result.judgement.doubts


def _open_model(model: str | os.PathLike[str], method: str) -> Bundle[Any]:
    from pydantic import TypeAdapter

    from tasks.methods.bundle import open_bundle
    from tasks.settings import BundleSource

    bundle = open_bundle(TypeAdapter(BundleSource).validate_python(os.fspath(model)))
    if bundle.card.task != method:
        raise QuickmriError(f"{model} is a {bundle.card.task} model, and this call takes a {method} model")
    return bundle


def reconstruct(
    t1w: GivenImage | None,
    fast: GivenImage,
    model: str | os.PathLike[str] = "t2-8x",
    *,
    mask: GivenImage | None = None,
    sidecar: Mapping[str, Any] | None = None,
    retrospective: bool = False,
    ratio: float | None = None,
) -> Reconstruction:
    """Reconstruct a full T2w from a T1w and an under-sampled T2w, as `quickmri infer` does.

    Each image is a path, an s3:// URL or a nibabel image, in any orientation and units. `mask` is your own brain
    mask, and `sidecar` holds BIDS metadata of `fast` that its files lack. With `retrospective`, `fast` is a full T2w
    that is first under-sampled by `ratio`. An exam that is wrong for the model raises `QuickmriError`.
    """
    with public_call():
        from tasks.cohort.loose_scans import loose_scan
        from tasks.methods.options import InferSettings
        from tasks.methods.results import apply_to_scans

        bundle = _open_model(model, "recon")
        scans = [loose_scan(fast, "fast", "T2w", {} if retrospective else {"acq": "fast"}, sidecar)]
        scans += [] if t1w is None else [loose_scan(t1w, "t1w", "T1w")]
        scans += [] if mask is None else [loose_scan(mask, "mask", "mask", {"desc": "brain"})]
        chosen = {"retrospective": retrospective, "ratio": ratio, "allow_missing_t1": t1w is None}
        return Reconstruction(*_fields(apply_to_scans(bundle, scans, InferSettings.model_validate(chosen))))


def map_relaxation(
    scan: GivenImage,
    model: str | os.PathLike[str],
    *,
    phase: GivenImage | None = None,
    sidecar: Mapping[str, Any] | None = None,
) -> RelaxationMaps:
    """Map T2 or T2* from a MOLED scan, as `quickmri infer` does.

    `scan` is a complex image, or a magnitude image that comes with `phase`. It is taken to follow the model's protocol
    unless its sidecar names another. A scan that is wrong for the model raises `QuickmriError`.
    """
    with public_call():
        from tasks.cohort.loose_scans import loose_scan
        from tasks.methods.options import InferSettings
        from tasks.methods.results import apply_to_scans
        from tasks.protocols.comparison import suffix_of

        bundle = _open_model(model, "mapping")
        protocol = bundle.card.protocol
        parts = (
            {"scan": (scan, {})}
            if phase is None
            else {"scan": (scan, {"part": "mag"}), "phase": (phase, {"part": "phase"})}
        )
        stated = {"MOLEDProtocol": protocol.name, **(sidecar or {})}
        scans = [
            loose_scan(image, name, suffix_of(protocol), {"acq": "moled"} | part, stated)
            for name, (image, part) in parts.items()
        ]
        return RelaxationMaps(*_fields(apply_to_scans(bundle, scans, InferSettings())))
