"""Regions on heads that are painted from label maps: the registration beside ANTsPy's SyN, and regional medians."""

import time
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.measure import data, main, peer
from infra.storage import locate
from models.fields import random_field
from models.regions.alignment import place_map
from models.regions.images import Image, grid_points, tensor, transformed
from models.regions.labels import labels_at, majority
from models.regions.warping import register
from tasks.cohort.volumes import Volume, read_map

NUCLEI = {"thalamus": (10, 49), "caudate": (11, 50), "putamen": (12, 51), "pallidum": (13, 52)}
_TISSUES = {
    (2, 41, 7, 46, 16, 28, 60, 85): (1.0, 0.065),
    (3, 42, 8, 47, 17, 53, 18, 54, 26, 58): (0.62, 0.095),
    (4, 5, 14, 15, 24, 43, 44): (0.18, 1.0),
    NUCLEI["thalamus"]: (0.84, 0.072),
    NUCLEI["caudate"]: (0.7, 0.08),
    NUCLEI["putamen"]: (0.77, 0.064),
    NUCLEI["pallidum"]: (0.93, 0.048),
}
"""The brightness in a T1w and the T2 in seconds, by FreeSurfer's numbers."""
ATLAS, SUBJECTS = "01", ("03", "05", "09")


def _labels(number: str) -> Volume:
    volume = read_map(locate(data() / f"label-maps/training_seg_{number}.nii.gz"))[0]
    labels = volume.voxels.astype(np.int16) * np.isin(volume.voxels, sum(_TISSUES, ()))
    box = ndimage.find_objects((labels > 0).view(np.uint8))[0]
    corner = nib.affines.from_matvec(np.eye(3), [each.start - 10 for each in box])
    return Volume(np.pad(labels[box], 10), volume.affine @ corner)


def _painted(labels: np.ndarray, column: int) -> np.ndarray:
    values = np.zeros(labels.max() + 100, np.float32)
    for numbers, tissue in _TISSUES.items():
        values[list(numbers)] = tissue[column]
    return values[labels]


def _t1w(labels: Volume, seed: str) -> np.ndarray:
    rng, shape = np.random.default_rng(int(seed)), labels.voxels.shape
    clean = ndimage.gaussian_filter(_painted(labels.voxels, 0), 0.6) * (1 + 0.03 * random_field(rng, shape, 3))
    return np.abs(clean + 0.04 * rng.standard_normal(shape, np.float32)) * (labels.voxels > 0)


def _dice(found: np.ndarray, truth: np.ndarray) -> float:
    pairs = [(found == label, truth == label) for numbers in NUCLEI.values() for label in numbers]
    return float(np.mean([2 * (one & other).sum() / (one.sum() + other.sum()) for one, other in pairs]))


def registration(out: Path) -> dict[str, Any]:
    """The mean Dice of the eight deep nuclei, with one label map as the atlas. Both programs get the same brains."""
    out.mkdir(parents=True, exist_ok=True)
    atlas, figures = _labels(ATLAS), {}
    template = _t1w(atlas, ATLAS)
    nib.save(nib.Nifti1Image(template, atlas.affine), out / "template.nii")
    nib.save(nib.Nifti1Image(atlas.voxels, atlas.affine), out / "atlas.nii")
    for number in SUBJECTS:
        truth = _labels(number)
        t1, start = _t1w(truth, number), time.process_time()
        warp = register(Image.of(truth.affine, t1), Image.of(atlas.affine, template))
        seconds = time.process_time() - start
        found = labels_at(atlas.voxels, atlas.affine, warp(grid_points(truth.affine, t1.shape)))
        nib.save(nib.Nifti1Image(t1, truth.affine), out / "subject.nii")
        syn = peer("peer_syn.py", *(out / f"{name}.nii" for name in ("subject", "template", "atlas", "found")))
        figures[number] = {
            "quickmri": {"dice": _dice(found, truth.voxels), "core_seconds": seconds, "agreement": warp.agreement},
            "SyN": {"dice": _dice(np.asarray(nib.load(out / "found.nii").dataobj), truth.voxels), **syn},
        }
    return figures


def _medians(seconds: np.ndarray, labels: np.ndarray) -> np.ndarray:
    regions = [*NUCLEI.values(), (2, 41), (3, 42), (17, 53)]
    return np.array([np.median(seconds[(labels == n) & (seconds < 0.25)]) for each in regions for n in each])


def medians(_: Path) -> dict[str, Any]:
    """Regional medians of a moved and distorted T2 map against those of its true regions, aligned and not."""
    figures = {}
    for number in SUBJECTS:
        truth, rng, shape = _labels(number), np.random.default_rng(int(number)), (128, 128, 21)
        t1 = Image.of(truth.affine, _t1w(truth, number), truth.voxels > 0)
        centre = nib.affines.apply_affine(truth.affine, np.argwhere(truth.voxels == 10).mean(0))
        affine = nib.affines.from_matvec(np.diag([1.72, 1.72, 4.0]), centre - (110, 110, 36))
        turn = Rotation.from_rotvec(rng.normal(0, 2, 3), degrees=True).as_matrix()
        motion = nib.affines.from_matvec(turn, centre - turn @ centre + rng.normal(0, 2.5, 3))
        nominal = grid_points(affine, shape)
        points = transformed(motion, nominal + tensor(2 * random_field(rng, shape, (4, 4, 2))[..., None] * (0, 1, 0)))
        rates = Image.of(
            truth.affine, 1 / _painted(truth.voxels, 1).clip(1e-3) * (truth.voxels > 0), truth.voxels > 0
        ).smoothed(0.6)
        rate, share = np.sum([rates.at(points + tensor((0, 0, z))).numpy() for z in (-1.3, 0, 1.3)], axis=0)
        seconds = (share > 1.5) * share / rate.clip(1e-3) * (1 + 0.05 * rng.standard_normal(shape))
        start = time.process_time()
        placement = place_map(seconds, affine, t1, phase_axis=1)
        cost = time.process_time() - start
        expected, found, unaligned = (
            _medians(seconds, majority(lambda at, truth=truth: labels_at(truth.voxels, truth.affine, at), each, affine))  # type: ignore[misc]
            for each in (points, placement.points, nominal)
        )
        figures[number] = {
            "worst_error_percent": float(100 * np.abs(found / expected - 1).max()),
            "without_alignment_percent": float(100 * np.abs(unaligned / expected - 1).max()),
            "distance_mm": float((placement.points - points).norm(dim=-1).numpy()[seconds > 0].mean()),
            "without_alignment_mm": float((nominal - points).norm(dim=-1).numpy()[seconds > 0].mean()),
            "agreement": placement.agreement,
            "core_seconds": cost,
        }
    return figures


if __name__ == "__main__":
    main(registration, medians)
