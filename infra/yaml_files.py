"""Reading the YAML files that people write: run files and protocols."""

import re
from typing import Any

import yaml

from infra.errors import InputError
from infra.storage import Location
from infra.tables import read_text

MAX_BYTES = 2**20
MAX_VALUES = 500_000
"""A file may hold this many keys and values, counting an alias as all that it stands for."""
MAX_DEPTH = 50
_PASTED_SPACES = re.compile(r"(?m)(?:^|(?<=[:,-]))[ \xa0]+")
"""Text from a web page has no-break spaces where YAML needs plain ones: in indentation, and after punctuation."""
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?=[\s,}\0])")


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _refuse_decimal_comma(value: yaml.Node) -> None:
    """Refuse `a: 0,465`. Within braces YAML reads it as `a: 0` and a key `465`, and elsewhere as text."""
    mark = value.start_mark
    if isinstance(value, yaml.ScalarNode) and (number := _DECIMAL_COMMA.match(mark.buffer or "", mark.pointer or 0)):
        raise _refusal(
            f"{number[0]} has a comma; write {number[0].replace(',', '.')} for a decimal number, "
            f"{number[0].replace(',', '')} for a whole one, or [{number[0].replace(',', ', ')}] for a list",
            mark,
        )


class _Loader(yaml.BaseLoader):
    """Leaves every scalar as text for pydantic to type, because YAML itself reads subject `010` as eight."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = self._depth = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count values as they are parsed. A few nested aliases can stand for billions of them."""
        event, before = self.peek_event(), self._values
        if self._depth >= MAX_DEPTH:
            raise _refusal(f"nested deeper than the limit of {MAX_DEPTH} levels", event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._values += self._sizes.get(id(node), MAX_VALUES)  # An alias within its own anchor has no end.
        else:
            self._values += 1
            self._sizes[id(node)] = self._values - before
        if self._values > MAX_VALUES:
            raise _refusal(f"more than the limit of {MAX_VALUES:,} values, with aliases written out", event.start_mark)
        return node

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, value in node.value:
            _refuse_decimal_comma(value)
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a key must be a name, and not a list or a mapping", key.start_mark)
            if key.value in seen:
                raise _refusal(f"{key.value!r} is given twice", key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(location: Location) -> dict[str, Any]:
    """Read a YAML mapping whose scalars are all text or None. A mistake is refused with its line."""
    try:
        content = yaml.load(_PASTED_SPACES.sub(lambda gap: " " * len(gap[0]), read_text(location, MAX_BYTES)), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"{location}, line {line}: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{location}: not a YAML file") from None
    if not isinstance(content, dict):
        raise InputError(f"{location}: expected lines of `key: value`")
    return content
