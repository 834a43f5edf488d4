"""Names and numbers as a reader wants them."""

import re
from collections.abc import Iterable

_UNITS = {"mm": "mm", "mm3": "mm³", "db": "dB", "litres": "litres", "ms": "ms", "hz": "Hz"}
"""A figure's or a column's name ends in its unit."""
_ACRONYMS = {"psnr": "PSNR", "ssim": "SSIM", "mae": "MAE", "dice": "Dice", "t1": "T1", "b0": "B0"}
_SHARES = re.compile(r".*_error|bias|coverage|normalised_mae|(median_|least_)?kept(_zero_filled)?")
"""The columns of score tables that hold shares, which read better as percentages."""


def unit_of(name: str) -> str:
    return _UNITS.get(name.rpartition("_")[2].lower(), "")


def title_of(name: str) -> str:
    """Turn `psnr_db` into `PSNR`, and `T1w_noise` into `T1w noise`."""
    words = name.split("_")
    title = " ".join(_ACRONYMS.get(word, word) for word in (words[:-1] if unit_of(name) and words[1:] else words))
    return title[:1].upper() + title[1:]


def heading_of(column: str) -> str:
    unit = "%" if _SHARES.fullmatch(column) else unit_of(column)
    return title_of(column) + f" ({unit})" * bool(unit)


def cell_text(column: str, cell: str) -> str:
    """Round a measured number to what can be read at a glance. Counts, labels and words stay as they are."""
    if _SHARES.fullmatch(column) and re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", cell):
        return f"{100 * float(cell):.1f}"
    if re.fullmatch(r"-?\d+\.\d+(e[-+]\d+)?", cell):
        return f"{float(cell):.3g}" if abs(float(cell)) < 100 else f"{float(cell):.0f}"
    return {"n/a": "", "True": "yes", "False": "no"}.get(cell, cell)


def each_sentence_once(texts: Iterable[str]) -> list[str]:
    """Merge descriptions that share sentences. A new sentence goes before those that follow it in its own text."""
    merged: list[str] = []
    for text in dict.fromkeys(texts):
        place = len(merged)
        for sentence in reversed(re.split(r"(?<=\.) +(?=[A-Z])", text.strip())):
            if sentence in merged:
                place = merged.index(sentence)
            elif sentence:
                merged.insert(place, sentence)
    return merged
