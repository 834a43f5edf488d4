"""Tab- and comma-separated tables."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence

from infra.errors import InputError
from infra.placeholders import read_fetched
from infra.storage import Location

MAX_BYTES = 64 * 2**20


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = " ".join(str(value).split()) or "n/a"
    # A spreadsheet would run these as formulas.
    return f"'{text}" if isinstance(value, str) and text[0] in "=+-@" else text


def table_bytes(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """Return a TSV file with one line for each row. An empty cell becomes `n/a`, as BIDS asks."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(row.get(column, "")) for column in columns] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def read_text(location: Location, limit: int = MAX_BYTES) -> str:
    """Read a UTF-8 text file of at most `limit` bytes."""
    content = read_fetched(location, limit + 1)
    if len(content) > limit:
        raise InputError(f"{location}: larger than the limit of {limit // 2**20} MB")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{location}: not UTF-8 text; save it as UTF-8") from None


def split_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    """Yield the cells of each row, without their quotes and the spaces around them."""
    for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True):
        yield [cell.strip() for cell in row]


def read_table(location: Location) -> list[dict[str, str]]:
    """Read a table that `table_bytes` made."""
    return list(csv.DictReader(io.StringIO(read_text(location)), delimiter="\t"))
