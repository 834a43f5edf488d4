"""How the slices of a picture are arranged, as its JPEG comment states it. The report's viewer goes by that."""

import json
from typing import Any

MARK = b"quickmri:"


def comment(layout: dict[str, Any]) -> bytes:
    return MARK + json.dumps(layout, separators=(",", ":")).encode()


def layout_of(picture: bytes) -> dict[str, Any]:
    """Return the layout of a JPEG file. A plain picture has none."""
    if (start := picture.find(MARK, 0, 1024)) < 0:
        return {}
    length = int.from_bytes(picture[start - 2 : start])  # A JPEG segment starts with its length, in two bytes of it.
    return dict(json.loads(picture[start + len(MARK) : start - 2 + length]))
