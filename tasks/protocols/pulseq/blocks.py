"""The blocks of a Pulseq file, with their times and their gradient moments. pypulseq does the parsing."""

import copy
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pypulseq

from models.physics.protocol import UnsupportedSequenceError
from tasks.protocols.pulseq.text import prepared

NAME_DEFINITION = "MOLEDProtocol"
MAX_FOV_METRES = 2.0
MAX_NUMBER = 1e9
"""No amplitude, frequency, time or count of a sound file reaches this."""
_RF_FIELDS = 10
_RF, _GX, _GY, _ADC = 1, 2, 3, 5
"""The columns of pypulseq's table of blocks."""


@contextmanager
def _parsing() -> Iterator[None]:
    """pypulseq reports a malformed file with whatever error it runs into, also when it unpacks a block later."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause = f"event or shape {error.args[0]} is missing" if isinstance(error, KeyError) else f"{error!s:.200}"
        raise UnsupportedSequenceError(f"not a readable Pulseq file: {cause}") from None


class Blocks:
    """A run of consecutive blocks. Indices and times count from its first block."""

    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence
        self.numbers = [int(number) for number in sequence.block_events]
        """The number that the file gives to each block."""
        self.edges = np.cumsum([0, *(sequence.block_durations[number] for number in self.numbers)])
        """The start of each block in seconds, and then the end of the last."""
        events = np.array([row[: _ADC + 1] for row in sequence.block_events.values()])
        self.with_pulse, self.with_x_gradient, self.with_y_gradient, self.with_readout = (
            np.flatnonzero(events[:, n]) for n in (_RF, _GX, _GY, _ADC)
        )
        self.samples = np.array([sequence.adc_library.data[n][0] if n else 0 for n in events[:, _ADC]], int)
        """The number of samples that each block acquires."""

    def __getitem__(self, index: int) -> Any:
        number = self.numbers[index]
        with _parsing():
            return self._sequence.get_block(number)

    def __len__(self) -> int:
        return len(self.numbers)

    def between(self, start: int, stop: int) -> "Blocks":
        """Return the blocks from index `start` up to, but without, `stop`."""
        sequence = copy.copy(self._sequence)
        sequence.block_events = {number: sequence.block_events[number] for number in self.numbers[start:stop]}
        sequence.block_durations = {number: sequence.block_durations[number] for number in sequence.block_events}
        return Blocks(sequence)

    def lengths(self, definition: str, largest_metres: float) -> list[float]:
        """Return a definition's lengths in metres. If one is larger than `largest_metres`, all are millimetres."""
        try:
            stated = np.atleast_1d(self._sequence.definitions.get(definition, [])).astype(float)
        except ValueError:
            stated = np.array([np.nan])
        if not (np.isfinite(stated) & (stated > 0)).all():
            raise UnsupportedSequenceError(f"its {definition} definition must hold positive lengths, without units")
        return (stated / 1000 if stated.max(initial=0) > largest_metres else stated).tolist()

    @property
    def stated_name(self) -> str | None:
        """The name of the protocol that quickmri wrote this file for."""
        name = self._sequence.definitions.get(NAME_DEFINITION)
        return name.strip() if isinstance(name, str) else None

    @property
    def stated_fov(self) -> list[float]:
        """The lengths of the FOV definition in metres. There are none if the file has no such definition."""
        return self.lengths("FOV", MAX_FOV_METRES)

    @cached_property
    def _integrals(self) -> list[Any]:
        with _parsing():
            return [None if axis is None else axis.antiderivative() for axis in self._sequence.get_gradients()]

    def moments(self, times: np.ndarray) -> np.ndarray:
        """Return the gradient moments in cycles per metre that were played up to each time, with shape (times, 3)."""
        return np.stack(
            [np.zeros_like(times) if k is None else k(np.clip(times, *k.x[[0, -1]])) for k in self._integrals], -1
        )

    def refusal(self, index: int, cause: str) -> UnsupportedSequenceError:
        """Make the error for a block that cannot be modelled."""
        return UnsupportedSequenceError(f"block {self.numbers[index]}: {cause}")


def _require_sound_numbers(sequence: Any) -> None:
    """Refuse numbers that pypulseq would take as they are, and that no scanner could play."""
    for name, library in (
        ("RF", sequence.rf_library),
        ("gradient", sequence.grad_library),
        ("ADC", sequence.adc_library),
    ):
        for number, fields in library.data.items():
            values = np.array(fields, float)
            if not (np.abs(values) < MAX_NUMBER).all() or (name == "ADC" and (values[0] < 1 or values[1] <= 0)):
                raise ValueError(f"{name} event {number} holds an impossible number")
    if not all((np.abs(shape) < MAX_NUMBER).all() for shape in sequence.shape_library.data.values()):
        raise ValueError("a shape holds an impossible number")
    if not all(0 <= duration < MAX_NUMBER for duration in sequence.block_durations.values()):
        raise ValueError("a block has an impossible duration")


def parse_blocks(text: str) -> Blocks:
    """Parse a Pulseq file of version 1.2 to 1.5."""
    text = prepared(text)
    sequence = pypulseq.Sequence(use_block_cache=False)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "protocol.seq")).write_text(text)
        with _parsing():
            sequence.read(str(path), detect_rf_use=False, remove_duplicates=False)
            # pypulseq 1.5.0 appends a letter to the numbers of an older file's pulses, and then fails to round it.
            pulses = sequence.rf_library.data
            pulses.update({number: fields[:_RF_FIELDS] for number, fields in pulses.items()})
            _require_sound_numbers(sequence)
            sequence.remove_duplicates(in_place=True)
            return Blocks(sequence)
