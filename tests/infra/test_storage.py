import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from infra.arrays import Arrays, group_files
from infra.errors import InputError
from infra.records import read_record
from infra.storage import absolute, locate
from infra.tables import read_table, table_bytes
from infra.yaml_files import read_yaml


@pytest.mark.parametrize("name", ["plain", "a b/ü #1%20+.txt"])
def test_files_round_trip_and_identities_follow_content(place, name):
    assert (place / name).identity() is None
    (place / name).write(b"first")
    before = (place / name).identity()
    assert ((place / name).read(), (place / name).read(2), place.files()) == (b"first", b"fi", {name: before})
    (place / name).write(b"second")
    assert (place / name).identity() != before


def test_a_folder_is_not_confused_with_a_longer_name(place):
    for name in ("sub-1/a", "sub-1/deep/b", "sub-10/a"):
        (place / name).write(b"x")
    assert set((place / "sub-1").files()) == {"a", "deep/b"}
    assert set(place.files(lambda folder: "deep" not in folder)) == {"sub-1/a", "sub-10/a"}
    (place / "sub-1/a").delete()
    assert set(place.files()) == {"sub-1/deep/b", "sub-10/a"}


def test_modification_times_are_unix_seconds(place):
    (place / "sub-1/scan").write(b"x")
    assert place.modification_times(lambda _: True) == {"sub-1/scan": pytest.approx(time.time(), abs=60)}


def test_a_missing_file_is_named(place):
    with pytest.raises(InputError, match="absent"):
        (place / "absent").read()


def test_credentials_in_a_url_are_refused_without_echoing_them():
    with pytest.raises(ValueError, match="environment") as refusal:
        absolute("s3://key:hunter2@bucket/x")
    assert "hunter2" not in str(refusal.value)


def test_arrays_round_trip(place):
    values = np.random.default_rng(0).random((3, 4, 5), np.float32)
    for path, content in group_files("a.zarr", {"values": values}, {"note": 1}).items():
        (place / path).write(content)
    stored = Arrays(place / "a.zarr")
    assert np.array_equal(stored.read("values", 1), values[1]) and stored.attributes["note"] == 1
    (place / "a.zarr/values/c/0/0/0").delete()
    with pytest.raises(InputError, match=r"a\.zarr: its file values.* is missing"):
        Arrays(place / "a.zarr").read("values", 1)


def test_a_damaged_record_is_none_and_a_newer_format_is_refused(tmp_path):
    location = locate(tmp_path / "record.json")
    location.write(b'{"key": "a", "outp')
    assert read_record(location) is None
    location.write_json({"format": 99})
    with pytest.raises(InputError, match="format 99"):
        read_record(location)


def test_table_cells_cannot_become_formulas_or_new_rows(tmp_path):
    locate(tmp_path / "t.tsv").write(table_bytes(["a", "b"], [{"a": "=cmd()\n\tx", "b": -1.5}]))
    assert read_table(locate(tmp_path / "t.tsv")) == [{"a": "'=cmd() x", "b": "-1.5"}]


def test_yaml_keeps_labels_as_typed_and_refuses_repeated_keys(tmp_path):
    location = locate(tmp_path / "a.yaml")
    location.write("\ufefflabels: [010, no]\r\nempty:\r\n".encode())
    assert read_yaml(location) == {"labels": ["010", "no"], "empty": None}
    location.write(b"a: 1\na: 2\n")
    with pytest.raises(InputError, match="line 2: 'a' is given twice"):
        read_yaml(location)


def test_a_lock_admits_one_holder_at_a_time(place, monkeypatch):
    monkeypatch.setattr("infra.storage.lease.POLL_SECONDS", 0.05)
    events = []

    def hold(_):
        with (place / "lock").locked(lambda: None):
            events.append("in")
            time.sleep(0.3)
            events.append("out")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(hold, range(3)))
    assert events == ["in", "out"] * 3
