import time

import pytest

from infra.errors import InputError
from infra.storage import locate
from infra.yaml_files import read_yaml

NESTED_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))


def read(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    return read_yaml(locate(tmp_path / "a.yaml"))


def test_aliases_and_tight_lists_are_read(tmp_path):
    found = read(tmp_path, "a: &b [17,47]\nc: {d: *b,e: 1,f: '2,5'}")
    assert found == {"a": ["17", "47"], "c": {"d": ["17", "47"], "e": "1", "f": "2,5"}}


def test_no_break_spaces_from_a_web_page_count_as_spaces(tmp_path):
    assert read(tmp_path, "a:\xa01\nb:\n\xa0\xa0-\xa0c\xa0d") == {"a": "1", "b": ["c\xa0d"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NESTED_ALIASES + "*a40 : 1", "limit of 500,000 values"),
        (NESTED_ALIASES, "limit of 500,000 values"),
        ("a: &a [*a]", "limit of 500,000 values"),
        ("a: &a [1]\n*a : 2", "line 1: a key must be a name"),
        ("a: " + "[" * 100_000, "nested deeper"),
        ("a: 1\n" * 300_000, "limit of 1 MB"),
        ("a: 1\nb: {c: 89, line_ms: 0,465}", "line 2: 0,465 has a comma; write 0.465"),
        ("a: {b: 14,5, c: 29,5}", "14,5 has a comma; write 14.5"),
        ("a: -4,5", "-4,5 has a comma; write -4.5"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_mistake_is_refused_quickly_with_its_cause(tmp_path, text, cause):
    start = time.process_time()
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)
    assert time.process_time() - start < 2
