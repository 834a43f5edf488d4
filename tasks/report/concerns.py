"""Which subjects to look at first. A concern of one is the edge of what sound scans give."""

from collections.abc import Callable, Mapping
from typing import Any

# By quality figure: what to look for, and the concern that a value raises.
RULES: dict[str, tuple[str, Callable[[float], float]]] = {
    "registration_agreement": ("T1w and T2w match poorly", lambda value: 0.11 / max(value, 0.01)),
    "registration_mm": ("T1w moved far", lambda value: value / 40),
    "contrast_correlation": ("the T1w has the contrast of a T2w", lambda value: max(0, value) / 0.45),
    "brain_litres": ("unusual brain volume", lambda value: abs(value - 1.4) / 0.6),
    "mask_dice": ("your mask differs from ours", lambda value: (1 - value) / 0.12),
    "mask_outside_head": ("the mask leaves the head", lambda value: value / 0.03),
    "T1w_noise": ("noisy T1w", lambda value: value / 0.15),
    "T2w_bias_spread": ("strong shading", lambda value: value / 0.35),
    "novelty": ("unlike the training scans", lambda value: value / 1.5),
    "relative_uncertainty": ("uncertain map", lambda value: value / 0.4),
    "gain_db": ("little gain over zero-filling", lambda value: 2 ** (1 - value)),
}


def concern(figures: Mapping[str, Any]) -> tuple[float, str]:
    """The greatest, with its cause."""
    # A head is no brain, so its volume says nothing.
    judged = figures.keys() & RULES.keys() - ({"brain_litres"} if figures.get("mask") == "head" else set())
    return max(((RULES[name][1](figures[name]), RULES[name][0]) for name in judged), default=(0.0, ""))
