"""The two sums that the differentiable model spends its time on, compiled, with their gradients."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from models.compiled import compiled
from models.physics.kernel import cos_sin, fast_exp

BLOCK = 512
"""This many points are handled at a time, so that they stay in the first-level cache."""

_compiled = compiled(fastmath={"contract", "reassoc", "nsz", "nnan"}, error_model="numpy")


@_compiled
def _geometric_sums(starts: np.ndarray, ratios: np.ndarray, count: int) -> np.ndarray:
    sums = np.empty((starts.shape[1], count), np.complex64)
    for row in range(len(sums)):
        real, imaginary = starts[0, row].copy(), starts[1, row].copy()
        ratio_real, ratio_imaginary = ratios[0, row], ratios[1, row]
        for power in range(count):
            sum_real = sum_imaginary = np.float32(0)
            for i in range(len(real)):
                a, b = real[i], imaginary[i]
                sum_real += a
                sum_imaginary += b
                real[i] = a * ratio_real[i] - b * ratio_imaginary[i]
                imaginary[i] = a * ratio_imaginary[i] + b * ratio_real[i]
            sums[row, power] = complex(sum_real, sum_imaginary)
    return sums


@_compiled
def _polynomials(coefficients: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """Evaluate each row's polynomial at the conjugates of its ratios, by Horner's rule."""
    values = np.zeros_like(ratios)
    for row in range(len(coefficients)):
        real, imaginary, ratio_real, ratio_imaginary = values[0, row], values[1, row], ratios[0, row], ratios[1, row]
        for power in range(coefficients.shape[1] - 1, -1, -1):
            add_real, add_imaginary = coefficients[row, power].real, coefficients[row, power].imag
            for i in range(len(real)):
                a, b = real[i], imaginary[i]
                real[i] = a * ratio_real[i] + b * ratio_imaginary[i] + add_real
                imaginary[i] = b * ratio_real[i] - a * ratio_imaginary[i] + add_imaginary
    return values


class _PowerSums(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, starts: Tensor, logs: Tensor, count: int) -> Tensor:
        ratios = logs[0].exp() * torch.stack([logs[1].cos(), logs[1].sin()])
        context.save_for_backward(starts, ratios)
        return torch.from_numpy(_geometric_sums(starts.detach().contiguous().numpy(), ratios.numpy(), count))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (real, imaginary), ratios = context.saved_tensors
        of_starts, (a, b) = (
            torch.from_numpy(_polynomials(each.resolve_conj().contiguous().numpy(), ratios.numpy()))
            for each in (gradient, gradient * torch.arange(gradient.shape[1]))
        )
        return of_starts, torch.stack([real * a + imaginary * b, real * b - imaginary * a]), None


def power_sums(starts: Tensor, logs: Tensor, count: int) -> Tensor:
    """Return s[row, n] = sum_i starts[row, i] exp(n logs[row, i]) for n below `count`, as a complex tensor.

    Both arguments are float32 on the CPU, with shape (2, rows, terms): the real and then the imaginary part.
    """
    sums: Tensor = _PowerSums.apply(starts, logs, count)
    return sums


@_compiled
def _wave(logs: np.ndarray, turns: np.ndarray, block: np.ndarray, wave: np.ndarray) -> None:
    """Fill the two rows of `wave` with the real and imaginary part of exp(logs . block + 2 pi i turns . block)."""
    real, imaginary = wave[0], wave[1]
    wave.fill(0)
    for row in range(len(block)):
        values, log, turn = block[row], logs[row], turns[row]
        for i in range(BLOCK):
            real[i] += log * values[i]
            imaginary[i] += turn * values[i]
    for i in range(BLOCK):
        size, (cosine, sine) = fast_exp(real[i]), cos_sin(imaginary[i])
        real[i], imaginary[i] = size * cosine, size * sine


@_compiled
def _wave_sums(logs: np.ndarray, turns: np.ndarray, blocks: np.ndarray, groups: np.ndarray) -> np.ndarray:
    sums, wave = np.zeros((len(blocks), groups.max() + 1, 2, BLOCK), np.float32), np.empty((2, BLOCK), np.float32)
    for block in range(len(blocks)):
        for term in range(len(logs)):
            _wave(logs[term], turns[term], blocks[block], wave)
            for part in range(2):
                into, values = sums[block, groups[term], part], wave[part]
                for i in range(BLOCK):
                    into[i] += values[i]
    return sums


@_compiled
def _wave_gradients(
    logs: np.ndarray, turns: np.ndarray, blocks: np.ndarray, groups: np.ndarray, gradient: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    of_logs, of_turns, of_blocks = np.zeros_like(logs), np.zeros_like(turns), np.zeros_like(blocks)
    wave, full_turn = np.empty((2, BLOCK), np.float32), np.float32(2 * np.pi)
    a, b = wave[0], wave[1]
    for block in range(len(blocks)):
        for term in range(len(logs)):
            _wave(logs[term], turns[term], blocks[block], wave)
            real, imaginary = gradient[block, groups[term], 0], gradient[block, groups[term], 1]
            for i in range(BLOCK):  # From here on, these rows are the gradients of the log and of the turns.
                a[i], b[i] = real[i] * a[i] + imaginary[i] * b[i], full_turn * (imaginary[i] * a[i] - real[i] * b[i])
            for row in range(blocks.shape[1]):
                values, into, log, turn = blocks[block, row], of_blocks[block, row], logs[term, row], turns[term, row]
                of_log = of_turn = np.float32(0)
                for i in range(BLOCK):
                    of_log += a[i] * values[i]
                    of_turn += b[i] * values[i]
                    into[i] += log * a[i] + turn * b[i]
                of_logs[term, row] += of_log
                of_turns[term, row] += of_turn
    return of_logs, of_turns, of_blocks


class _WaveSums(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logs: Tensor, turns: Tensor, blocks: Tensor, groups: np.ndarray) -> Tensor:
        context.arrays = (*(each.detach().contiguous().numpy() for each in (logs, turns, blocks)), groups)
        return torch.from_numpy(_wave_sums(*context.arrays))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *map(torch.from_numpy, _wave_gradients(*context.arrays, gradient.contiguous().numpy())), None


def wave_sums(logs: Tensor, turns: Tensor, maps: Tensor, groups: np.ndarray) -> Tensor:
    """Return the sum of exp(logs @ maps + 2 pi i turns @ maps) over the terms of each group.

    The coefficients are (terms, maps), the maps are (maps, points), and the result is (2, groups, points).
    """
    blocks = functional.pad(maps, (0, -maps.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK)).transpose(0, 1)
    sums: Tensor = _WaveSums.apply(logs, turns, blocks, groups)
    return sums.permute(2, 1, 0, 3).flatten(2)[..., : maps.shape[1]]
