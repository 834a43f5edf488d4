"""Plain sheets of a few labelled slices, for samples. They are drawn without a plotting library, which loads slowly."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIDE, CAPTION, BAR = 220, 18, 44


@dataclass(frozen=True)
class Panel:
    title: str
    plane: np.ndarray
    """Indexed [rightwards, upwards]."""
    top: float
    """The value at the end of the scale, which starts from zero."""
    unit: str | None = None
    """Makes it a map: in Navia, with a colour bar."""
    aspect: float = 1.0
    """A voxel's height over its width."""


@cache
def navia() -> np.ndarray:
    from cmcrameri import cm

    return np.asarray(cm.navia(np.arange(256), bytes=True)[:, :3])


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(12)


def _upright(plane: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(plane.T[::-1].astype(np.float32)).resize(size, Image.Resampling.BILINEAR))


def _tile(panel: Panel) -> Image.Image:
    extent = np.array(panel.plane.shape) * [1, panel.aspect]
    width, height = np.maximum(1, extent * SIDE / extent.max()).astype(int).tolist()
    levels = (255 * _upright(panel.plane / max(panel.top, 1e-30), (width, height)).clip(0, 1)).astype(np.uint8)
    pixels = navia()[levels] * (levels > 0)[..., None] if panel.unit else np.dstack([levels] * 3)
    tile = Image.new("RGB", (SIDE + BAR * bool(panel.unit), SIDE + CAPTION))
    tile.paste(Image.fromarray(pixels), ((SIDE - width) // 2, CAPTION + (SIDE - height) // 2))
    pen = ImageDraw.Draw(tile)
    pen.text((4, 2), panel.title, font=_font())
    if panel.unit:
        tile.paste(Image.fromarray(navia()[::-1, None]).resize((8, SIDE - 30)), (SIDE + 2, CAPTION + 20))
        pen.text((SIDE + 2, CAPTION), panel.unit, font=_font())
        for share in (0, 0.5, 1):
            place = SIDE + 13, CAPTION + 20 + (1 - share) * (SIDE - 30)
            pen.text(place, f"{share * panel.top:g}", font=_font(), anchor="lm")
    return tile


def sheet(rows: Sequence[Sequence[Panel]]) -> bytes:
    """Return a JPEG file of these rows."""
    tiles = [[_tile(panel) for panel in row] for row in rows]
    image = Image.new("RGB", (max(sum(tile.width for tile in row) for row in tiles), len(rows) * (SIDE + CAPTION)))
    for number, row in enumerate(tiles):
        for left, tile in zip(np.cumsum([0, *(tile.width for tile in row)]).tolist(), row, strict=False):
            image.paste(tile, (left, number * (SIDE + CAPTION)))
    content = io.BytesIO()
    image.save(content, "JPEG", quality=88, subsampling=0)
    return content.getvalue()
