"""Every slice of several images of one scan, as tiles of one JPEG file that the report's viewer pages through."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from nibabel import orientations
from PIL import Image

from infra.picture_layout import comment
from models.regions.tissues import fluid_limit
from tasks.pictures.drawing import navia

MOST_PIXELS = 14e6
MOST_BYTES = 990_000
"""A subject can have three pictures: of its preprocessing, of its result, and of its scores or regions."""
LARGEST_SIDE, SMALLEST_SIDE = 448, 224
BLOCK = 8
"""Tiles start on JPEG's blocks, so that none bleeds into the next."""


@dataclass(frozen=True)
class Layer:
    title: str
    voxels: np.ndarray
    """They lie on the stack's grid. A layer in colour has a last axis of red, green and blue, each up to `top`."""
    top: float = 1.0
    """The value at the end of the scale, which starts from zero."""
    style: Literal["grey", "map", "colour", "outline"] = "grey"
    """A map gets a colour bar. An outline is drawn over the other layers, where its voxels pass half of `top`."""
    unit: str = ""
    note: str = ""
    """What to look for."""
    is_anatomy: bool = True
    """A layer that is not, such as k-space, is indexed [rightwards, upwards, slice], and is neither turned nor cut."""


def fluid_outline(t1: np.ndarray, brain: np.ndarray) -> Layer:
    """Return the outline of what is dark in a T1w. Unlike white matter, fluid stands out in every kind of T1w."""
    limit = np.float32(fluid_limit(t1[brain]) if brain.any() else 1)
    note = "It should enclose the ventricles of the other images evenly, on every side."
    return Layer("Fluid in the T1w", 2 - t1 * (1.5 / limit), style="outline", note=note)


def _arrangement(affine: np.ndarray, slice_axis: int) -> tuple[np.ndarray, str]:
    """Return how to turn a volume to [rightwards, upwards, slice] as radiologists see it, and its sides' letters."""
    world, direction = orientations.io_orientation(affine).T.astype(int)
    across, upwards = sorted((axis for axis in range(3) if axis != slice_axis), key=world.__getitem__)
    arrangement = np.zeros((3, 2), int)
    arrangement[[across, upwards, slice_axis]] = (
        (0, -direction[across]),
        (1, direction[upwards]),
        (2, direction[slice_axis]),
    )
    ends = ("RL", "AP", "SI")
    return arrangement, ends[world[across]] + ends[world[upwards]]


def _tiles(layer: Layer, voxels: np.ndarray, size: tuple[int, int]) -> list[Image.Image]:
    levels = (voxels * np.float32(255 / max(layer.top, 1e-30))).clip(0, 255).astype(np.uint8)
    levels = levels.swapaxes(0, 2)[:, ::-1]
    if layer.style == "map":
        levels = navia()[levels] * (voxels.swapaxes(0, 2)[:, ::-1, :, None] > 0)
    method = Image.Resampling.BICUBIC if layer.style == "grey" else Image.Resampling.BILINEAR
    return [Image.fromarray(np.ascontiguousarray(plane)).resize(size, method) for plane in levels]


def _tile_size(shape: Sequence[int], spacing: np.ndarray, count: int) -> tuple[int, int]:
    """Keep each voxel, unless the picture would then pass its limits."""
    extent = np.array(shape[:2]) * spacing[:2]
    longest = np.clip(extent.max() / spacing[:2].min(), SMALLEST_SIDE, LARGEST_SIDE)
    sides = extent * min(longest / extent.max(), math.sqrt(MOST_PIXELS / count / extent.prod()))
    width, height = (BLOCK * max(1, round(side / BLOCK)) for side in sides)
    return width, height


def _colour_bar() -> list[str]:
    return [f"#{bytes(colour).hex()}" for colour in navia()[::51]]


def _encoded(image: Image.Image, layout: dict[str, Any]) -> bytes:
    for quality in (85, 75, 60, 40, 15):
        image.save(content := io.BytesIO(), "JPEG", quality=quality, subsampling=0, comment=comment(layout))
        if content.tell() <= MOST_BYTES:
            break
    return content.getvalue()


def stack_picture(
    layers: Sequence[Layer], shown: np.ndarray, affine: np.ndarray, slice_axis: int, oriented: bool = True
) -> bytes:
    """Return a JPEG file with a tile for each slice and layer. Voxels outside `shown` are left black."""
    arrangement, sides = _arrangement(affine, slice_axis)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)[arrangement[:, 0].argsort()]
    shown = orientations.apply_orientation(shown, arrangement)
    used = [np.flatnonzero(shown.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    box = tuple(
        slice(each[0], each[-1] + 1) if len(each) else slice(0, size)
        for each, size in zip(used, shown.shape, strict=True)
    )
    visible, tiles = shown[box], []
    width, height = size = _tile_size(visible.shape, spacing, visible.shape[2] * len(layers))
    for layer in layers:
        if layer.is_anatomy:
            voxels = orientations.apply_orientation(layer.voxels, arrangement)[box]
            voxels = voxels * (visible[..., None] if layer.style == "colour" else visible)
        else:
            voxels = layer.voxels[:, :, :: arrangement[slice_axis, 1]][:, :, box[2]]
        tiles.append(_tiles(layer, voxels, size))
    count = visible.shape[2]
    across = max(1, round(math.sqrt(count / len(layers))))
    mode = "RGB" if any(layer.style in ("map", "colour") for layer in layers) else "L"
    image = Image.new(mode, (across * len(layers) * width, math.ceil(count / across) * height))
    for number, layer_tiles in enumerate(tiles):
        for index, tile in enumerate(layer_tiles):
            image.paste(tile, ((index % across * len(layers) + number) * width, index // across * height))
    areas = visible.sum(axis=(0, 1)).cumsum()
    layout = {
        "tile": size,
        "across": across,
        "mm": (visible.shape[:2] * spacing[:2]).round(1).tolist(),
        "slices": [int(box[2].start), count, shown.shape[2]],
        "start": int(np.searchsorted(areas, 0.6 * areas[-1])),
        "sides": sides if oriented else "",
        "layers": [
            {"title": each.title, "style": each.style, "note": each.note, "anatomy": each.is_anatomy}
            | ({"top": each.top, "unit": each.unit, "colours": _colour_bar()} if each.style == "map" else {})
            for each in layers
        ],
    }
    return _encoded(image, layout)
