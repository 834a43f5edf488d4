"""Reconstructing one slice of a raw scan, by linear SENSE or with the network."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from models.raw.cascade import RawCascade, solve_for
from models.raw.coils import VirtualCoils, fine_maps
from models.raw.encoding import ExactSolve, Measured, iterated_sense, line_waves, linear_sense
from models.raw.slices import Lines

FIRST_WEIGHT, FIRST_ITERATIONS = 0.002, 6


@dataclass(frozen=True)
class SliceResult:
    """Images of shape (readout, phase), in the units of the coils' root sum of squares."""

    image: np.ndarray
    half_width: np.ndarray
    residual: np.ndarray
    """The root sum of squares over the coils of what the result leaves of the measured lines, zero-filled."""
    unexplained: float
    """The energy of that residual beyond the noise's."""
    energy: float
    """The energy of the measured lines. Both are in units of the noise variance."""


class SliceProblem:
    """One slice's lines and coil maps, cut to the box around the object. That box is all that has to be solved for."""

    def __init__(self, lines: Lines, coils: VirtualCoils, level: float, device: torch.device) -> None:
        """`level` is the brightness of the brain in the virtual coils, which is also its signal-to-noise ratio."""
        maps, self._level, self._lines = fine_maps(coils.coarse, coils.shape), level, lines.mixed(coils.mixing)
        inside = maps[0] != 0
        rows, columns = (np.flatnonzero(inside.any(axis).numpy()) for axis in (1, 0))
        self._box = tuple(_span(each, size) for each, size in zip((rows, columns), coils.shape, strict=True))
        self._coils, maps = coils, maps[(slice(None), *self._box)].contiguous()
        self._shading = coils.shading(maps).to(device) * level
        self._measured = Measured(
            torch.from_numpy(self._lines.values)[None, :, self._box[0]] / level,
            maps[None],
            line_waves(coils.shape[1], lines.frequencies)[self._box[1]],
            torch.full((1, 1, 1), 1 / level),
        ).to(device)

    def _whole(self, boxed: Tensor) -> np.ndarray:
        whole = np.zeros(self._coils.shape, np.float32)
        whole[self._box] = boxed[0].cpu().numpy()
        return whole

    def first_images(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a quick linear result: in the virtual coils' units, and in those of the scanner's coils."""
        image = iterated_sense(self._measured, torch.tensor(FIRST_WEIGHT), FIRST_ITERATIONS).abs()
        return self._whole(image * self._level), self._whole(image * self._shading)

    def sense(self) -> np.ndarray:
        """Return the magnitude of linear SENSE."""
        return self._whole(linear_sense(self._measured).abs() * self._shading)

    @cached_property
    def _solve(self) -> ExactSolve:
        return solve_for(self._measured)

    def reconstruct(self, model: RawCascade, t1: np.ndarray | None) -> SliceResult:
        """`t1` lies on the slice's grid, with the brain near one."""
        guide = torch.zeros_like(self._shading) if t1 is None else torch.from_numpy(t1[self._box]).to(self._shading)
        solution = model(self._measured, guide[None], self._solve)
        left = self._lines.values.copy()
        left[:, self._box[0]] -= self._level * self._measured.forward(solution.image)[0].cpu().numpy()
        residual = Lines(left, self._lines.frequencies).mixed(self._coils.unmixing)
        return SliceResult(
            image=self._whole(solution.image.abs() * self._shading),
            half_width=self._whole(solution.half_width * self._shading),
            residual=residual.root_sum_of_squares(self._coils.shape[1]),
            unexplained=max(0.0, _energy(left) - left.size),
            energy=_energy(self._lines.values),
        )


def _energy(values: np.ndarray) -> float:
    return float(np.square(np.abs(values)).sum(dtype=float))


def _span(inside: np.ndarray, size: int) -> slice:
    """Return the range that holds these indices, and is at least 16 long so that the networks can pool it."""
    first, last = (int(inside[0]), int(inside[-1])) if len(inside) else (0, 0)
    start = max(0, min(first, size - 16))
    return slice(start, max(last + 1, start + 16))
