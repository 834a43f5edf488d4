import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np
import pytest

from infra.arrays import Arrays, write_group
from infra.errors import InputError
from infra.records import Record, read_record
from infra.storage import absolute, locate, s3
from infra.tables import read_table, write_table
from infra.yaml_files import read_yaml
from tests.servers import WEED, eventually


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
    (place / "sub-1").delete()
    assert set(place.files()) == {"sub-10/a"}


def test_a_missing_file_is_named(place):
    with pytest.raises(InputError, match="absent"):
        (place / "absent").read()


def test_a_wrong_bucket_is_named(s3_server):
    with pytest.raises(InputError, match="no such bucket"):
        locate("s3://not-there/out").require_writable()


def test_credentials_in_a_url_are_refused_without_echoing_them():
    with pytest.raises(ValueError, match="environment") as refusal:
        absolute("s3://key:hunter2@bucket/x")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.skipif(not WEED, reason="moto accepts any key; install SeaweedFS")
def test_a_profiles_expiring_credentials_are_renewed(bucket, tmp_path, monkeypatch):
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]

    def issue(secret):
        soon = (datetime.now(UTC) + timedelta(minutes=2)).isoformat()
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "Expiration": soon}
        (tmp_path / "keys").write_text(json.dumps(keys))

    (bucket / "file").write(b"content")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name in ("_connection", "_store"):  # As in a new process.
        monkeypatch.setattr(s3, name, cache(getattr(s3, name).__wrapped__))
    issue("no longer valid")
    with pytest.raises(InputError, match="key"):
        (bucket / "file").read()
    issue(secret)
    assert eventually((bucket / "file").read, 5) == b"content"


def test_arrays_round_trip(place):
    values = np.random.default_rng(0).random((3, 4, 5), np.float32)
    write_group(place / "a.zarr", {"values": values}, {"note": 1})
    stored = Arrays(place / "a.zarr")
    assert np.array_equal(stored.read("values", 1), values[1]) and stored.attributes["note"] == 1


def test_a_damaged_record_is_none_and_a_newer_format_is_refused(tmp_path):
    location = locate(tmp_path / "record.json")
    location.write(b'{"key": "a", "outp')
    assert read_record(location) is None
    Record("a", {}, format=99).write(location)
    with pytest.raises(InputError, match="format 99"):
        read_record(location)


def test_table_cells_cannot_become_formulas_or_new_rows(tmp_path):
    write_table(locate(tmp_path / "t.tsv"), ["a", "b"], [{"a": "=cmd()\n\tx", "b": -1.5}])
    assert read_table(locate(tmp_path / "t.tsv")) == [{"a": "'=cmd() x", "b": "-1.5"}]


def test_yaml_keeps_labels_as_typed_and_refuses_repeated_keys(tmp_path):
    location = locate(tmp_path / "a.yaml")
    location.write("\ufefflabels: [010, no]\r\nempty:\r\n".encode())
    assert read_yaml(location) == {"labels": ["010", "no"], "empty": None}
    location.write(b"a: 1\na: 2\n")
    with pytest.raises(InputError, match="line 2: 'a' is given twice"):
        read_yaml(location)


def test_a_lock_admits_one_holder_at_a_time(place, monkeypatch):
    monkeypatch.setattr("infra.storage.lease.RENEW_SECONDS", 0.05)
    events = []

    def hold(_):
        with (place / "lock").locked(lambda: None):
            events.append("in")
            time.sleep(0.3)
            events.append("out")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(hold, range(3)))
    assert events == ["in", "out"] * 3


def test_a_dead_runs_lock_on_s3_is_taken_over(bucket, monkeypatch):
    monkeypatch.setattr("infra.storage.lease.RENEW_SECONDS", 0.05)
    monkeypatch.setattr("infra.storage.lease.STALE_SECONDS", 0.5)
    (bucket / "lock").write(b"someone else")
    waits = []
    with (bucket / "lock").locked(lambda: waits.append(1)):
        assert (bucket / "lock").read() != b"someone else"
    assert waits == [1] and not bucket.files()
