"""The text of a Pulseq file, checked and tidied for pypulseq. That would take minutes to parse a huge one."""

import re

from infra.storage import Location
from infra.tables import read_text
from models.physics.protocol import UnsupportedSequenceError

MAX_BYTES = 16 * 2**20
MAX_LINES = 600_000
MAX_LINE_LENGTH = 10_000
MAX_BLOCKS = 50_000
MAX_EVENTS = 20_000
MAX_PULSES = 4000
MAX_SHAPE_SAMPLES = 500_000
"""All the shapes of a file may hold this many samples together."""
MAX_PLAYED_SAMPLES = {"RF": 20_000_000, "GRADIENTS": 3_000_000}
"""The blocks of a file may play this many samples of shaped pulses, and of shaped gradients."""
_BLOCK_COLUMNS = 8
_RF_COLUMNS, _GRADIENT_COLUMNS = slice(2, 3), slice(3, 6)
_SHAPE = re.compile(r"shape_id +(\d{1,9})\nnum_samples +(\d+)\n((?:[-+.\d].*\n)*)")
_EMPTY_RUN = "98765.5\n98765.5\n-2\n"
"""In a compressed shape, a value that is given twice is followed by the length of its run less two."""


def read_pulseq_text(location: Location) -> str:
    return read_text(location, MAX_BYTES)


def _require_at_most(count: float, limit: int, what: str) -> None:
    if count > limit:
        raise UnsupportedSequenceError(f"it has more than the limit of {limit:,} {what}; write fewer repetitions")


def _rows(text: str, section: str) -> list[list[str]]:
    """Return the first cells of each row of a section. All that follows them is one more."""
    tables = "".join(re.findall(rf"(?m)^\[{section}\]\n([^[]*)", text))
    return [line.split(maxsplit=_BLOCK_COLUMNS) for line in re.findall(r"(?m)^\d.*", tables)]


def _require_within_limits(text: str, minor: int) -> None:
    if not (blocks := _rows(text, "BLOCKS")):
        raise UnsupportedSequenceError("not a Pulseq file: it lists no [BLOCKS]")
    if max(map(len, blocks)) > _BLOCK_COLUMNS:
        raise UnsupportedSequenceError(f"not a readable Pulseq file: a block has over {_BLOCK_COLUMNS} columns")
    shapes = _SHAPE.findall(text)
    sizes = {number: float(samples) for number, samples, _ in shapes}
    _require_at_most(len(blocks), MAX_BLOCKS, "blocks")
    _require_at_most(sum(row[_RF_COLUMNS] != ["0"] for row in blocks), MAX_PULSES, "pulses")
    _require_at_most(text.count("\n") - len(blocks) - sum(each[2].count("\n") for each in shapes), MAX_EVENTS, "events")
    _require_at_most(sum(map(float, re.findall(r"num_samples +(\d+)", text))), MAX_SHAPE_SAMPLES, "samples in shapes")
    for section, columns, shape_column in (
        ("RF", _RF_COLUMNS, 2),
        ("GRADIENTS", _GRADIENT_COLUMNS, 2 + 2 * (minor > 4)),
    ):
        events = {row[0]: sizes.get(row[shape_column], 0) for row in _rows(text, section) if len(row) > shape_column}
        played = sum(events.get(number, 0) for row in blocks for number in row[columns])
        _require_at_most(played, MAX_PLAYED_SAMPLES[section], f"played samples of [{section}] shapes")


def prepared(text: str) -> str:
    """Return the text as pypulseq can read it, and refuse a file that is too large."""
    _require_at_most(text.count("\n"), MAX_LINES, "lines")
    lines = [line.strip() for line in text.split("\n")]
    if max(map(len, lines)) > MAX_LINE_LENGTH:
        raise UnsupportedSequenceError(f"not a Pulseq file: a line has over {MAX_LINE_LENGTH:,} characters")
    # pypulseq's reader needs the final blank line, and searches for it without end otherwise.
    text = "\n".join(lines) + "\n\n"
    version = re.search(r"(?m)^\[VERSION\]\nmajor +(\d{1,3})\nminor +(\d{1,3})$", text)
    if not version:
        raise UnsupportedSequenceError("not a Pulseq file: it states no [VERSION]")
    major, minor = map(int, version.groups())
    if major != 1 or not 2 <= minor <= 5:
        raise UnsupportedSequenceError(f"it has version {major}.{minor} of Pulseq, and 1.2 to 1.5 can be read")
    _require_within_limits(text, minor)
    if minor < 4:  # pypulseq 1.5.0 fails on an old shape that compression left as long as it was.
        return _SHAPE.sub(lambda shape: shape[0] + _EMPTY_RUN * (shape[3].count("\n") == int(shape[2])), text)
    return text
