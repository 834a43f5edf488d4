"""The five steps of Xiang et al., in the order of either recipe.

The default under-samples first, so that transform, mask, bias field and scale come from what a fast exam has.
The paper's recipe finishes the full T2w, stripped, and under-samples it last.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from infra.errors import InputError
from infra.fingerprints import voxel_fingerprint
from models.preprocessing.bias import bias_field
from models.preprocessing.denoise import noise_level, non_local_means
from models.recon.sampling import Sampling
from tasks.anatomy.brain import brain_mask, filled, head_mask
from tasks.anatomy.grids import image_on, mask_on, moved
from tasks.anatomy.masks import read_mask
from tasks.anatomy.plausibility import correlation, fluid_brightness, share_cut_off
from tasks.anatomy.prepared import ExamDescription
from tasks.anatomy.quality import AnatomyFigures, both_files
from tasks.anatomy.registration import Registration
from tasks.anatomy.sampling import Acquired, read_fast, read_full
from tasks.anatomy.settings import PreprocessSettings
from tasks.cohort.pairing import Pair
from tasks.cohort.scans import Scan
from tasks.cohort.sidecars import require_t2_weighting
from tasks.cohort.volumes import Magnitude, Volume, foreground, read_magnitude

MIN_MASK_VOXELS = 500
THIN_SLICES = 2.0
"""Slices up to this many voxels thick resemble their neighbours enough to be denoised with them."""


def _shading(volume: Volume, mask: np.ndarray, name: str) -> np.ndarray:
    if np.count_nonzero(volume.voxels[mask]) < MIN_MASK_VOXELS:
        raise InputError(f"the brain mask covers almost none of the {name}'s signal")
    return bias_field(volume.voxels, mask & (volume.voxels > 0), volume.spacing)


class _Exam:
    """The steps on one exam, and what they measure on the way."""

    def __init__(self, pair: Pair, settings: PreprocessSettings, acquired: Acquired) -> None:
        self.pair, self.settings, self.acquired = pair, settings, acquired
        self.fingerprints: list[str] = []
        self.figures: dict[str, Any] = {
            "mask": "own" if pair.mask else "head",
            "stripped": False,
            "doubts": [],
            "filter_misfit": acquired.filter_misfit,
        }
        self._note(acquired.source, "T2w")

    def _note(self, image: Magnitude, name: str) -> Magnitude:
        """Keep what the reader found in an image."""
        self.fingerprints.append(voxel_fingerprint(image.volume.voxels))
        self.figures["doubts"] += [f"{name}: {doubt}" for doubt in image.doubts]
        if corrections := image.figures.corrections(name):
            self.figures["corrections"] = self.figures.get("corrections", []) + corrections
        return image

    def _stop_if_failed(self) -> None:
        """Later steps on images that do not match would only add false causes."""
        AnatomyFigures(**self.figures).judge(both_files(self.pair))

    def denoised(self, volume: Volume, name: str) -> Volume:
        if not self.settings.denoise:
            return volume
        inside = foreground(volume.voxels)
        sigma = noise_level(volume.voxels, inside)
        self.figures[f"{name}_noise"] = sigma / float(np.median(volume.voxels[inside][::7]))
        across_slices = volume.spacing[0] < THIN_SLICES * volume.spacing[1]
        return volume.with_voxels(non_local_means(volume.voxels, sigma, across_slices))

    def bias(self, volume: Volume, mask: np.ndarray, name: str) -> tuple[np.ndarray, Volume]:
        """Return the field that is to be divided out, and the image without shading. The checks always need that."""
        field = _shading(volume, mask, name)
        flat = volume.with_voxels(volume.voxels / field)
        if not self.settings.bias_correction:
            return np.ones_like(field), flat
        self.figures[f"{name}_bias_spread"] = float(field[mask].std())
        return field, flat

    def scale(self, brain: np.ndarray, name: str) -> np.float32:
        if not self.settings.normalise or not brain.any():
            return np.float32(1)
        scale = brain.max() if self.settings.recipe == "paper" else np.percentile(brain[brain > 0], 99)
        self.figures[f"{name}_scale"] = float(scale)
        return np.float32(scale)

    def _own_mask(self, t1: Volume | None) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return the user's mask on the T1w's grid or on the T2w's, whichever it was drawn on."""
        if self.pair.mask is None:
            return None, None
        mask, t2, stored = read_mask(self.pair.mask.location), self.acquired.volume, self.acquired.source.volume
        self.figures["brain_litres"] = np.count_nonzero(mask.voxels) * mask.voxel_litres
        if any(mask.viewed_like(grid.affine).shares_grid(grid) for grid in (t2, stored)):
            return None, mask_on(mask, t2)
        if t1 and (arranged := mask.arranged_like(t1.affine)).shares_grid(t1):
            return arranged.voxels, None
        raise InputError(f"{self.pair.mask.location} is on the grid of neither the T1w nor the T2w")

    def _found_brain(self, t1: Volume, scan: Scan) -> np.ndarray | None:
        if not self.settings.brain_extraction:
            return None
        found = None
        # Beside a user's mask, ours is only to compare with: a head that we cannot mask is why users bring their own.
        with suppress(*[InputError] * bool(self.pair.mask)):
            found, self.figures["stripped"] = brain_mask(t1, scan.location)
        if found is not None and not self.pair.mask:
            self.figures["mask"] = "already stripped" if self.figures["stripped"] else "deepbet"
            self.figures["brain_litres"] = np.count_nonzero(found) * t1.voxel_litres
        return found

    def _motion(self, t1: Volume, region: np.ndarray, fast: Volume) -> np.ndarray:
        """Return the matrix from world points of the T1w, which is free of shading, to those of the fast scan."""
        motion = np.eye(4)
        if self.settings.registration:
            registration = Registration(t1, region, fast, self.acquired.band[1])
            alignment, advantage = registration.align(), registration.mirror_advantage()
            self.figures["mirror_advantage"] = advantage
            self._stop_if_failed()
            self.figures["registration_agreement"] = alignment.agreement
            self._stop_if_failed()
            self.figures["registration_mm"], motion = registration.distance_moved(alignment), alignment.to_fixed
        self.figures["T2w_to_T1w"] = np.linalg.inv(motion).round(6).tolist()
        return motion

    def t1_and_mask(self, fast: Volume) -> tuple[np.ndarray, np.ndarray]:
        """Return the finished T1w and the brain mask, both on the fast scan's grid."""
        scan = self.pair.t1
        t1 = self._note(read_magnitude(scan.location), "T1w").in_slices() if scan else None
        own, mask = self._own_mask(t1)
        if t1 is None or scan is None:
            return np.zeros_like(fast.voxels), head_mask(fast) if mask is None else mask
        found = self._found_brain(t1, scan)
        brain = found if own is None else own
        has_data = filled(t1.voxels > 0)  # deepbet guesses a brain even where a T1w has been blanked.
        region = (head_mask(t1) if brain is None else brain) & has_data
        t1 = self.denoised(t1, "T1w")
        field, flat = self.bias(t1, region, "T1w")
        motion = self._motion(flat, region, fast)
        if mask is None:
            mask = mask_on(moved(t1.with_voxels(region if own is None else own), motion), fast)
        if found is not None and self.pair.mask:
            ours = mask_on(moved(t1.with_voxels(found), motion), fast)
            self.figures["mask_dice"] = float(2 * (ours & mask).sum() / max(1, ours.sum() + mask.sum()))
        if brain is None and self.pair.mask:  # A mask that was drawn on the T2w can only now be laid on the T1w.
            region = mask_on(fast.with_voxels(mask), moved(t1, motion)) & has_data
            field, flat = self.bias(t1, region, "T1w")
        if self.figures["mask"] != "head":
            self.figures["T1w_fluid_brightness"] = fluid_brightness(flat.voxels[region][::7])
        self.figures["T1w_cut_off"] = share_cut_off(moved(t1.with_voxels(region), motion), fast)
        aligned = image_on(moved(t1.with_voxels(t1.voxels / field), motion), fast)
        return aligned / self.scale(aligned[mask], "T1w"), mask

    def gain(self, t2: Volume, t1: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return the T2w's bias field times its scale, and check its weighting."""
        field, flat = self.bias(t2, mask, "T2w")
        if self.figures["mask"] != "head":  # A scalp is bright in both weightings.
            brain = flat.voxels[mask][::7]
            self.figures["T2w_fluid_brightness"] = fluid_brightness(brain)
            if self.pair.t1:
                self.figures["contrast_correlation"] = correlation(t1[mask][::7], brain)
        field *= self.scale(t2.voxels[mask] / field[mask], "T2w")
        return field

    def aligned_full_scan(self, scan: Scan, mask: np.ndarray, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
        """Return a full T2w at the place and the scale of the real fast scan, and the motion that took it there."""
        require_t2_weighting(scan)
        full, fast = self._note(read_magnitude(scan.location), "full T2w").in_slices(), self.acquired.volume
        region, motion = head_mask(full), np.eye(4)
        for _ in range(2 if self.settings.registration else 0):  # The whole head finds the brain, which then decides.
            flat = full.with_voxels(full.voxels / _shading(full, region, "full T2w"))
            alignment = Registration(flat, region, fast, self.acquired.band[1]).align()
            self.figures["full_agreement"], motion = alignment.agreement, alignment.to_fixed
            self._stop_if_failed()
            region = mask_on(fast.with_voxels(mask), moved(full, motion))
        aligned = image_on(moved(full, motion), fast)
        shared = mask & (aligned > 0)
        blurred = sampling.zero_filled(aligned)[shared].astype(float)
        return aligned * np.float32(blurred @ fast.voxels[shared] / (blurred @ blurred or 1)), motion


def prepare(
    pair: Pair, settings: PreprocessSettings, full: Scan | None = None
) -> tuple[ExamDescription, dict[str, np.ndarray]]:
    """Return the description and the arrays of a prepared exam. The caller judges its figures.

    `full` is a full T2w beside a real fast scan. It is aligned to that scan, and changes nothing else.
    """
    paper = settings.recipe == "paper"
    if paper and pair.is_fast:
        raise InputError(f"{pair.t2.location}: the paper's recipe needs a full T2w")
    acquired = read_fast(pair.t2) if pair.is_fast else read_full(pair.t2, settings.ratio, settings.box)
    exam, t2, motion = _Exam(pair, settings, acquired), acquired.volume, None
    sampling = Sampling.central(t2.voxels.shape, lines=acquired.band[1], samples=acquired.band[0])
    # A fast scan is never denoised: that would change the measured band, which the result has to keep.
    fast = t2 if pair.is_fast else t2.with_voxels(sampling.zero_filled(t2.voxels))
    t1, mask = exam.t1_and_mask(t2 if paper else fast)
    if pair.mask and mask.any():
        exam.figures["mask_outside_head"] = float(1 - head_mask(fast)[mask].mean())
    if not pair.is_fast:
        t2 = exam.denoised(t2, "T2w")
    gain = exam.gain(t2 if paper else fast, t1, mask)
    arrays = {"t1": t1 * mask if paper else t1, "mask": mask, "gain": gain}
    if not pair.is_fast:
        arrays["t2"] = t2.voxels / gain * mask if paper else t2.voxels / gain
    elif full:
        truth, motion = exam.aligned_full_scan(full, mask, sampling)
        arrays["t2"] = truth / gain
    arrays["fast"] = sampling.zero_filled(arrays["t2"]) if paper else fast.voxels / gain
    figures = AnatomyFigures(**exam.figures)
    description = ExamDescription(
        shape=mask.shape,
        affine=t2.affine.tolist(),
        geometry=acquired.source.header.geometry.with_affine(acquired.result_affine),
        # The paper's recipe cuts along the mask, and a mask of the head leaves the face in.
        stripped=(paper and figures.mask != "head") or figures.stripped,
        band=acquired.band,
        acquisition=acquired.acquisition,
        full_to_fast=None if motion is None else motion.tolist(),
        levels={name: float(np.percentile(arrays[name][mask], 99)) or 1.0 for name in ("t1", "fast")},
        fingerprints=exam.fingerprints,
        figures=figures,
    )
    return description, arrays
