"""The demo's synthetic cohort: T1w, T2w, fast and MOLED scans of made-up heads, as a scanner would give them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.spatial.transform import Rotation

from infra.nifti import Geometry, image_bytes, make_image
from infra.records import digest
from infra.storage import Location, json_bytes
from infra.version import __version__
from models.fields import random_field
from models.kspace import to_image
from models.physics.protocol import Protocol
from models.recon.sampling import Sampling, central_lines
from tasks.runner.items import Item, Product, Stage
from tasks.synthesis.heads import Head, make_head
from tasks.synthesis.scanner import grid_for, scan
from tasks.synthesis.settings import Nonidealities
from tasks.synthesis.tissue import Tissue

SHAPE = (160, 192, 56)
AFFINE = np.array([[1.15, 0, 0, -92], [0, 1.15, 0, -127], [0, 0, 2.5, -56], [0, 0, 0, 1]])
MOLED_SLICES = 6
MOLED_SCANNER = Nonidealities(
    noise=(0.006, 0.006),
    b0_hz=(-40, 40),
    through_slice_hz=(-5, 5),
    ghost_share=0,
    rotating_share=0,
    translating_share=0,
    steep_b0_share=0,
    short_repetition_share=0,
)


@dataclass(frozen=True)
class Subject:
    label: str
    seed: int
    held_out: bool


def _as_scanned(rng: np.random.Generator, signal: np.ndarray) -> np.ndarray:
    shaded = signal * np.exp(0.08 * random_field(rng, signal.shape, 2))
    noise = rng.standard_normal((2, *signal.shape), np.float32) * 0.008 * signal.max()
    return 1000 * np.hypot(shaded + noise[0], noise[1]) / signal.max()


def weighted_images(rng: np.random.Generator, head: Head) -> tuple[np.ndarray, np.ndarray]:
    """An inversion recovery at TR/TI of 2500/1300 ms, and a spin echo at TR/TE of 5000/95 ms."""
    t1w = head.m0 * np.abs(1 - 2 * np.exp(-1.3 / head.t1) + np.exp(-2.5 / head.t1))
    t2w = head.m0 * (1 - np.exp(-5 / head.t1)) * np.exp(-0.095 / head.t2)
    return _as_scanned(rng, t1w), _as_scanned(rng, t2w)


def _nudged(rng: np.random.Generator, affine: np.ndarray) -> np.ndarray:
    """The head moves a few millimetres and degrees between scans."""
    motion = np.eye(4)
    motion[:3, :3], motion[:3, 3] = Rotation.from_rotvec(rng.normal(0, 0.03, 3)).as_matrix(), rng.normal(0, 2, 3)
    return motion @ affine


def moled_exam(seed: int, protocol: Protocol, slices: int) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
    """Complex images and their labels, each [readout, phase, slice], and their affine."""
    grid, rng = grid_for(protocol), np.random.default_rng(seed)
    affine = np.diag([*(np.array(protocol.field_of_view) * 1e3 / grid), 8, 1])
    affine[:3, 3] = -110, -127, -6
    head = make_head(seed, (*grid, slices), affine)
    maps = head.m0, head.t2, 1 / head.t2_prime, head.fat, head.brain
    samples = [scan(rng, protocol, Tissue(*(each[..., n] for each in maps)), MOLED_SCANNER) for n in range(slices)]
    images = np.stack([to_image(sample.kspace[0]) for sample in samples], -1)
    labels = {name: np.stack([sample.labels[name] for sample in samples], -1) for name in ("t2", "t2star", "brain")}
    return images, labels, affine * [*np.divide(grid, protocol.matrix), 1, 1]


def _stem(subject: Subject) -> str:
    return f"{'test' if subject.held_out else 'train'}/sub-{subject.label}/anat/sub-{subject.label}"


def _scan_subject(protocol: Protocol, item: Item[Subject]) -> Product:
    """Return a subject's files in `train/` or `test/`, with what the test subject's scans lack in `truth/`."""
    subject, rng = item.job, np.random.default_rng(item.job.seed)
    head, stem = make_head(subject.seed, SHAPE, AFFINE), _stem(subject)
    t1w, t2w = weighted_images(rng, head)
    images = {f"{stem}_T1w": (t1w, _nudged(rng, AFFINE))}
    sidecars: dict[str, dict[str, object]] = {}
    if subject.held_out:
        lines = central_lines(SHAPE[1], 8)
        fast = Sampling.central(SHAPE[:2], lines).zero_filled(t2w.transpose(2, 0, 1)).transpose(1, 2, 0)
        moled, labels, moled_affine = moled_exam(subject.seed, protocol, MOLED_SLICES)
        images |= {
            f"{stem}_acq-fast_T2w": (fast, AFFINE),
            f"{stem}_acq-moled_part-mag_T2starw": (np.abs(moled), moled_affine),
            f"{stem}_acq-moled_part-phase_T2starw": (np.angle(moled), moled_affine),
            "truth/T2w": (t2w, AFFINE),
            "truth/brain": (head.brain, AFFINE),
            "truth/T2starmap": (labels["t2star"], moled_affine),
            "truth/moled-brain": (labels["brain"], moled_affine),
        }
        sidecars[f"{stem}_acq-fast_T2w"] = {"PhaseEncodingDirection": "j", "AcquisitionMatrixPE": lines}
        sidecars[f"{stem}_acq-moled_T2starw"] = {
            "MOLEDProtocol": protocol.name,
            "SliceThickness": 1e3 * protocol.slice_thickness,
        }
    else:
        images[f"{stem}_T2w"] = t2w, AFFINE
    files = {
        f"{name}.nii.gz": image_bytes(make_image(voxels.astype(np.float32), Geometry(affine.tolist())))
        for name, (voxels, affine) in images.items()
    }
    return Product(files | {f"{name}.json": json_bytes(sidecar) for name, sidecar in sidecars.items()})


def cohort_stage(subjects: Sequence[Subject], protocol: Protocol, root: Location) -> Stage[Subject]:
    """Return the stage that writes the demo's cohort."""
    items = [
        Item(f"sub-{each.label}", each, state=digest(__version__, each.seed), subject=each.label) for each in subjects
    ]
    return Stage("cohort", "cohort", partial(_scan_subject, protocol), "inline", root, items)
