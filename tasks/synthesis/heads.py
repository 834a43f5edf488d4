"""Synthetic heads: the MNI ICBM152 2009a tissue maps, deformed, with deep nuclei, lesions, skull and scalp."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from infra.nifti import read_image
from infra.storage import locate
from models.fields import random_field


class TissueValues(NamedTuple):
    """The proton density of a tissue relative to fluid, and its relaxation times in seconds, typical of 3 T."""

    m0: float
    t1: float
    t2: float
    t2_prime: float


class _Ellipsoid(NamedTuple):
    centre: tuple[int, int, int]
    radii: tuple[int, int, int]


class _Atlas(NamedTuple):
    grey: np.ndarray
    """The probability of grey matter at 1 mm, as `white` is that of white matter."""
    white: np.ndarray
    distance_outside: np.ndarray
    """The distance in millimetres from the brain's surface, negative within it, at 2 mm."""
    corner: np.ndarray
    """The MNI position of the first voxel."""


TISSUES = {
    "white": TissueValues(0.70, 0.85, 0.065, 0.20),
    "grey": TissueValues(0.83, 1.40, 0.090, 0.22),
    "fluid": TissueValues(1.00, 4.00, 0.650, 1.00),
    "nuclei": TissueValues(0.78, 1.10, 0.052, 0.06),
    "lesion": TissueValues(0.88, 1.50, 0.160, 0.30),
    "skull": TissueValues(0.08, 0.50, 0.030, 0.02),
    "fat": TissueValues(0.90, 0.38, 0.080, 0.05),
    "skin": TissueValues(0.60, 1.10, 0.042, 0.08),
}
_NUCLEI = (
    _Ellipsoid((25, 1, 0), (6, 16, 10)),  # Putamen
    _Ellipsoid((18, -4, -1), (5, 9, 6)),  # Globus pallidus
    _Ellipsoid((9, -18, -11), (5, 6, 4)),  # Substantia nigra and red nucleus
    _Ellipsoid((15, -57, -33), (6, 8, 5)),  # Dentate nucleus
)
"""The iron-rich nuclei of the right side, in MNI millimetres."""


@dataclass(frozen=True)
class Head:
    """The 3D tissue maps of one head, with times in seconds, and masks of its brain and of its scalp's fat."""

    m0: np.ndarray
    t1: np.ndarray
    t2: np.ndarray
    t2_prime: np.ndarray
    brain: np.ndarray
    fat: np.ndarray


def icbm_template(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the ICBM152 2009a map `gm`, `wm` or `t1`, which has no skull and peaks at one, with its affine."""
    # Importing nilearn would cost more than making a head.
    path = f"nilearn/datasets/data/mni_icbm152_{name}_tal_nlin_sym_09a_converted.nii.gz"
    voxels, header = read_image(locate(str(distribution("nilearn").locate_file(path))))
    return np.ascontiguousarray(voxels / voxels.max()), header.affine


@cache
def _atlas() -> _Atlas:
    maps = {}
    for name in ("gm", "wm", "t1"):
        maps[name], affine = icbm_template(name)
    brain = ndimage.binary_fill_holes(maps.pop("t1")[::2, ::2, ::2] > 0.05)
    signed = ndimage.distance_transform_edt(~brain, 2) - ndimage.distance_transform_edt(brain, 2)
    distance_outside = ndimage.gaussian_filter(signed.astype(np.float32), 1.5)
    return _Atlas(maps["gm"], maps["wm"], distance_outside, affine[:3, 3])


def _soft_edge(values: np.ndarray) -> np.ndarray:
    """Rise from 0 to 1 while the values pass from -0.5 to 0.5."""
    return np.clip(values + 0.5, 0, 1)


def make_head(seed: int, shape: tuple[int, int, int], affine: np.ndarray) -> Head:
    """Make the head that belongs to a seed. `affine` is an RAS-aligned grid in MNI millimetres."""
    rng = np.random.default_rng([seed, 152])
    atlas = _atlas()
    spacing = np.diag(affine)[:3]

    def field(millimetres: float) -> np.ndarray:
        return random_field(rng, shape, spacing * shape / millimetres)

    axes = np.ix_(*(affine[axis, 3] + spacing[axis] * np.arange(shape[axis]) for axis in range(3)))
    # The atlas is about a tenth larger than an average head.
    world = np.stack([(axis * rng.uniform(1, 1.12)).astype(np.float32) + 2 * field(60) for axis in axes])
    voxel = world - atlas.corner.astype(np.float32)[:, None, None, None]
    outside = ndimage.map_coordinates(atlas.distance_outside, voxel / 2, order=1, mode="nearest")
    head = outside < 17
    outside, world = outside[head], world[:, head]
    folded = voxel[:, head] + np.stack([1.1 * field(9)[head] for _ in range(3)])
    grey, white = (ndimage.map_coordinates(each, folded, order=1) for each in (atlas.grey, atlas.white))

    # An average of many brains is blurred: roughen and sharpen it, to get one brain's boundaries.
    fluid = np.clip(1 - grey - white, 0, 1)
    votes = np.stack([white * np.exp(0.3 * field(5)[head]), grey, 1.5 * fluid * np.exp(0.5 * field(4)[head])]) ** 3
    shares = dict(zip(("white", "grey", "fluid"), votes / votes.sum(0), strict=True))

    def overlay(tissue: str, share: np.ndarray) -> None:
        for name in shares:
            shares[name] = shares[name] * (1 - share)
        shares[tissue] = shares.get(tissue, 0) + share

    mirrored = np.stack([np.abs(world[0]), world[1], world[2]], -1)
    for centre, radii in _NUCLEI:
        distance = np.linalg.norm((mirrored - np.array(centre, np.float32)) / np.array(radii, np.float32), axis=-1)
        overlay("nuclei", _soft_edge(4 * (1 - distance)) * rng.uniform(0.5, 1) * (1 - shares["fluid"]))
    overlay("lesion", _soft_edge(4 * (field(7)[head] - rng.uniform(2.1, 2.8))) * shares["white"])
    skull_end_mm = rng.uniform(6, 8)
    for tissue, start in (("skull", 1.5), ("fat", skull_end_mm), ("skin", skull_end_mm + rng.uniform(3, 5))):
        overlay(tissue, _soft_edge(outside - start))

    # Where tissues share a voxel, their relaxation rates mix in proportion to their protons.
    values = {name: (np.exp(rng.normal(0, 0.05, 4)) * TISSUES[name]).astype(np.float32) for name in shares}
    protons = {name: share * values[name][0] for name, share in shares.items()}
    m0 = np.sum(list(protons.values()), axis=0)
    times = [m0 / sum(protons[name] / values[name][column] for name in shares) for column in (1, 2, 3)]

    def on_grid(inside: np.ndarray, background: float = 0) -> np.ndarray:
        volume = np.full(shape, background, inside.dtype)
        volume[head] = inside
        return volume

    t1, t2, t2_prime = (on_grid(time, 0.05) for time in times)
    return Head(
        on_grid(m0 * _soft_edge(skull_end_mm + 7 - outside)),
        t1,
        t2,
        t2_prime,
        on_grid(outside < 1),
        on_grid(shares["fat"] > 0.5),
    )


def head_slices(seed: int, lowest_mm: float, step_mm: float, count: int) -> np.ndarray:
    """Return axial slices of a head with voxels of 1 mm. The shape is (slices, 5, x, y), as `pose` takes them."""
    affine = np.array([[1, 0, 0, -96], [0, 1, 0, -130], [0, 0, step_mm, lowest_mm], [0, 0, 0, 1.0]])
    head = make_head(seed, (192, 228, count), affine)
    return np.stack([head.m0, head.t2, 1 / head.t2_prime, head.fat, head.brain]).transpose(3, 0, 1, 2)
