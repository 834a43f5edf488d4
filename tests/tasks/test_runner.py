"""The runner on a stage that copies text. tests/flows/test_ownership.py holds the same rules against the commands."""

import pytest

from infra.errors import InputError, StorageError
from tasks.runner.items import Item, Product, Stage
from tasks.runner.locks import Locks
from tasks.runner.run import Run
from tasks.runner.status import exit_code
from tasks.settings import RunOptions


def copy(item):
    if item.job == "bad":
        raise InputError("no good")
    return Product({f"files/{item.job}": item.state.encode()})


def execute(out, items, process=copy, begin=True, **stage):
    with Run(out, RunOptions()) as run:
        if begin:
            run.begin()
        run.complete(Stage("copy", "copy", process, "inline", out, items, **stage))
    return run.rows


def test_only_new_changed_and_damaged_items_run_again(place):
    items = [Item(name, name) for name in "abc"]
    execute(place, items)
    (place / "files/b").delete()
    items[2:] = Item("c", "renamed", state="2"), Item("d", "d")
    before = place.files(lambda _: True).keys() - {".quickmri.lock"}
    planned = execute(place, items, begin=False)
    assert [row.reason for row in planned] == ["", "an output is missing or was changed", "its inputs changed", "new"]
    assert place.files().keys() - {".quickmri.lock"} == before
    assert [row.status for row in execute(place, items)] == ["reused", "done", "done", "done"]
    assert set((place / "files").files()) == {"a", "b", "d", "renamed"}


def test_other_settings_replace_a_result_only_when_asked_to(root):
    execute(root, [Item("a", "a", state="first")])
    with pytest.raises(InputError, match=r"other settings.*--overwrite"):
        execute(root, other := [Item("a", "a", settings="other", state="second")])
    assert (root / "files/a").read() == b"first"
    execute(root, other, overwrite=True)
    assert (root / "files/a").read() == b"second"


@pytest.mark.parametrize(("jobs", "code"), [(["a"], 0), (["bad", "a"], 1), (["bad"], 2)])
def test_the_exit_code_says_how_it_went(root, jobs, code):
    assert exit_code(execute(root, [Item(job, job, subject=job) for job in jobs])) == code


def test_a_passing_fault_is_retried(root):
    faults = [OSError("hiccup")]

    def flaky(item):
        if faults:
            raise faults.pop()
        return copy(item)

    assert execute(root, [Item("a", "a")], flaky)[0].status == "done"


def test_an_input_that_changes_meanwhile_leaves_no_result(place):
    (source := place / "input").write(b"old")

    def overtaken(item):
        source.write(b"newer")
        return copy(item)

    (row,) = execute(place, [Item("a", "a", files={source: source.identity()})], overtaken)
    assert "changed while" in row.reason and not (place / "files").files()


def test_a_file_that_appears_while_an_item_runs_is_not_written_over(root):
    def overtaken(item):
        (root / "files/a").write(b"mine")
        return copy(item)

    (row,) = execute(root, [Item("a", "a")], overtaken)
    assert "in the way" in row.reason and (root / "files/a").read() == b"mine"


def test_a_run_that_has_lost_its_lock_stops(root, monkeypatch):
    checks = iter([None, StorageError("the lock was lost")])

    def require_held(_):
        if error := next(checks):
            raise error

    monkeypatch.setattr(Locks, "require_held", require_held)
    with pytest.raises(StorageError):
        execute(root, [Item(name, name) for name in "abc"])
    assert set((root / "files").files()) == {"a"}
