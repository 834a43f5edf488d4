"""The five steps of Xiang et al., in the order of either recipe.

The default under-samples first, so that transform, mask, bias field and scale come from what a fast exam has.
The paper's recipe finishes the full T2w, stripped, and under-samples it last.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from infra.errors import InputError
from infra.fingerprints import voxel_fingerprint
from infra.nifti import Geometry
from models.preprocessing.bias import bias_field
from models.preprocessing.denoise import noise_level, non_local_means
from models.preprocessing.resample import sinc_resample
from models.recon.sampling import central_band, under_sampled
from tasks.anatomy.brain import brain_mask, head_mask
from tasks.anatomy.itk import linear_resample
from tasks.anatomy.prepared import ExamDescription
from tasks.anatomy.quality import AnatomyFigures
from tasks.anatomy.registration import register
from tasks.anatomy.sampling import read_t2
from tasks.anatomy.settings import PreprocessSettings
from tasks.cohort.pairing import Pair
from tasks.cohort.volumes import Volume, foreground, read_anatomy, read_slices

MIN_AGREEMENT = 0.05
PRECISION_MM = 0.7
"""Of a registration to a fast scan."""
MIN_MASK_VOXELS = 500
THIN_SLICES = 2.0
"""Slices up to this many voxels thick resemble their neighbours enough to be denoised with them."""


def _denoised(volume: Volume, figures: dict[str, Any], name: str) -> Volume:
    inside = foreground(volume.voxels)
    sigma = noise_level(volume.voxels, inside)
    figures[f"{name}_noise"] = sigma / float(np.median(volume.voxels[inside][::7]))
    return volume.with_voxels(
        non_local_means(volume.voxels, sigma, volume.spacing[0] < THIN_SLICES * volume.spacing[1])
    )


def _own_mask(pair: Pair, t1: Volume | None, t2: Volume) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The user's mask on the T1w's grid or on the T2w's, whichever it was drawn on."""
    if pair.mask is None:
        return None, None
    mask = read_anatomy(pair.mask.location)[0]
    if (arranged := mask.arranged_like(t2.affine)).shares_grid(t2):
        return None, arranged.voxels > 0
    if t1 and (arranged := mask.arranged_like(t1.affine)).shares_grid(t1):
        return arranged.voxels > 0, None
    raise InputError(f"{pair.mask.location} is on the grid of neither the T1w nor the T2w")


def _gain(
    volume: Volume, mask: np.ndarray, settings: PreprocessSettings, figures: dict[str, Any], name: str
) -> np.ndarray:
    """Bias field times scale."""
    if np.count_nonzero(volume.voxels[mask]) < MIN_MASK_VOXELS:
        raise InputError(f"the brain mask covers almost none of the {name}'s signal")
    gain = np.ones(volume.voxels.shape, np.float32)
    if settings.bias_correction:
        gain = bias_field(volume.voxels, mask & (volume.voxels > 0), volume.spacing)
        figures[f"{name}_bias_spread"] = float(gain[mask].std())
    if settings.normalise:
        corrected = volume.voxels[mask] / gain[mask]
        scale = corrected.max() if settings.recipe == "paper" else np.percentile(corrected[corrected > 0], 99)
        figures[f"{name}_scale"] = float(scale)
        gain *= scale
    return gain


def _t1_on_t2_grid(
    pair: Pair, t2: Volume, lines: int, settings: PreprocessSettings, figures: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """The denoised T1w and the brain mask."""
    t1 = read_slices(pair.t1.location) if pair.t1 else None
    on_t1, on_t2 = _own_mask(pair, t1, t2)
    figures |= {"mask": "own" if pair.mask else "head", "stripped": False}
    if t1 is None or pair.t1 is None:
        return np.zeros_like(t2.voxels), head_mask(t2) if on_t2 is None else on_t2
    ours = None
    if pair.mask is None and settings.brain_extraction:
        on_t1, figures["stripped"] = brain_mask(t1, pair.t1.location)
        figures["mask"] = "already stripped" if figures["stripped"] else "deepbet"
    elif settings.brain_extraction:
        with suppress(InputError):  # Only to compare with: a head that we cannot mask is why users bring their own.
            ours, figures["stripped"] = brain_mask(t1, pair.t1.location)
    on_t1 = head_mask(t1) if on_t1 is None else on_t1
    if settings.denoise:
        t1 = _denoised(t1, figures, "T1w")
    t1_to_t2 = np.eye(4)
    if settings.registration:
        alignment = register(t1, t2, on_t1, lines)
        if alignment.agreement < MIN_AGREEMENT:
            raise InputError(
                f"registration failed: {pair.t1.location} does not match {pair.t2.location.name} "
                f"(agreement {alignment.agreement:.3f}, under {MIN_AGREEMENT}); are they of one head?"
            )
        # A stripped pair on one grid has been registered before, from full images; we only correct a clear error.
        settled = figures["stripped"] and t1.viewed_like(t2.affine).shares_grid(t2)
        if not settled or alignment.moved_mm > PRECISION_MM:
            t1_to_t2 = alignment.t1_to_t2
        figures |= {"registration_mm": alignment.moved_mm, "registration_agreement": alignment.agreement}
    figures["T2w_to_T1w"] = np.linalg.inv(t1_to_t2).round(6).tolist()
    moved = Volume(t1.voxels, t1_to_t2 @ t1.affine)
    mask = linear_resample(moved.with_voxels(on_t1), t2) > 0.5 if on_t2 is None else on_t2
    if ours is not None:
        ours = linear_resample(moved.with_voxels(ours), t2) > 0.5
        figures["mask_dice"] = float(2 * (ours & mask).sum() / max(1, ours.sum() + mask.sum()))
    return sinc_resample(moved.voxels, np.linalg.solve(moved.affine, t2.affine), t2.voxels.shape), mask


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Negative for a T1w and a T2w of one brain. Zero for a uniform image."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def prepare(pair: Pair, settings: PreprocessSettings) -> tuple[ExamDescription, dict[str, np.ndarray]]:
    """Return the description and the arrays of a prepared exam. The caller judges its figures."""
    paper = settings.recipe == "paper"
    if paper and pair.is_fast:
        raise InputError(f"{pair.t2.location}: the paper's recipe needs a full T2w")
    figures: dict[str, Any] = {}
    acquired = read_t2(pair.t2, pair.is_fast)
    t2 = acquired.volume
    band = acquired.band or central_band(t2.voxels.shape, settings.ratio, settings.box)
    # A fast scan is never denoised: that would change the measured band, which the result has to keep.
    guide = t2 if pair.is_fast or paper else t2.with_voxels(under_sampled(t2.voxels, band))
    t1, mask = _t1_on_t2_grid(pair, guide, band[1], settings, figures)
    figures["brain_litres"] = int(mask.sum()) * t2.voxel_litres
    if pair.mask and mask.any():
        figures["mask_outside_head"] = float(1 - head_mask(guide)[mask].mean())
    if settings.denoise and not pair.is_fast:
        t2 = _denoised(t2, figures, "T2w")

    gain = _gain(t2 if paper else guide, mask, settings, figures, "T2w")
    if pair.t1:
        t1 /= _gain(t2.with_voxels(t1), mask, settings, figures, "T1w")
    arrays = {"t1": t1 * mask if paper else t1, "mask": mask, "gain": gain}
    if not pair.is_fast:
        arrays["t2"] = t2.voxels / gain * mask if paper else t2.voxels / gain
    arrays["fast"] = under_sampled(arrays["t2"], band) if paper else guide.voxels / gain
    if pair.t1 and figures["mask"] != "head":  # A scalp is bright in both.
        figures["contrast_correlation"] = _correlation(arrays["t1"][mask][::7], arrays["fast"][mask][::7])
    if figures["mask"] == "head":  # A head is no brain, so its volume says nothing.
        del figures["brain_litres"]
    description = ExamDescription(
        shape=mask.shape,
        affine=acquired.volume.affine.tolist(),
        geometry=Geometry(acquired.stored_affine.tolist(), acquired.units),
        # The paper's recipe cuts along the mask, and a mask of the head leaves the face in.
        stripped=(paper and figures["mask"] != "head") or figures["stripped"],
        band=band,
        levels={name: float(np.percentile(arrays[name][mask], 99)) or 1.0 for name in ("t1", "fast")},
        fingerprints=[voxel_fingerprint(acquired.volume.voxels)],
        figures=AnatomyFigures(**figures),
    )
    return description, arrays
