"""YAML that people write."""

from typing import Any

import yaml

from infra.errors import InputError
from infra.storage import Location
from infra.tables import read_text

MAX_BYTES = 2**20


class _Loader(yaml.BaseLoader):
    """Leaves every scalar as text for pydantic to type: YAML itself reads subject `010` as eight."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(location: Location) -> dict[str, Any]:
    try:
        content = yaml.load(read_text(location, MAX_BYTES), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"{location}, line {line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{location}: not a YAML file") from None
    if not isinstance(content, dict):
        raise InputError(f"{location}: expected lines of `key: value`")
    return content
