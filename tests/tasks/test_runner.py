import pytest

from infra.errors import InputError
from tasks.runner import Item, Produced, Run, Stage
from tasks.settings import RunOptions
from tasks.status import exit_code, read_status


def execute(out, process, items, **options):
    with Run(out, RunOptions(**options)) as run:
        run.begin()
        run.execute(Stage("copy", process, "inline", out, run.records_for("copy", out)), items)
    return run.rows


def writer(out):
    def process(item):
        if item.job == "bad":
            raise InputError("no good")
        (out / f"files/{item.job}").write(item.key.encode())
        return Produced([f"files/{item.job}"])

    return process


def test_only_new_changed_and_damaged_items_run_again(place):
    items = [Item(name, name, "1") for name in "abc"]
    execute(place, writer(place), items)
    (place / "files/b").delete()
    items[2:] = Item("c", "renamed", "2"), Item("d", "d", "1")
    before = place.files()
    planned = execute(place, writer(place), items, dry_run=True)
    assert [row.reason for row in planned] == [
        "",
        "an output is missing or was changed",
        "its inputs, settings or model changed",
        "new",
    ]
    assert place.files() == before
    assert [row.status for row in execute(place, writer(place), items)] == ["reused", "done", "done", "done"]
    assert set((place / "files").files()) == {"a", "b", "d", "renamed"}


@pytest.mark.parametrize(("jobs", "code"), [(["a"], 0), (["bad", "a"], 1), (["bad"], 2)])
def test_the_exit_code_and_the_table_say_how_it_went(place, jobs, code):
    rows = execute(place, writer(place), [Item(job, job, "1", subject=job) for job in jobs])
    assert exit_code(rows) == code and read_status(place) == rows


def test_a_passing_fault_is_retried(place):
    faults = [OSError("hiccup")]

    def flaky(item):
        if faults:
            raise faults.pop()
        return writer(place)(item)

    assert execute(place, flaky, [Item("a", "a", "1")])[0].status == "done"


def test_an_input_that_changes_meanwhile_leaves_no_result(place):
    (source := place / "input").write(b"old")

    def overtaken(item):
        source.write(b"newer")
        return writer(place)(item)

    (row,) = execute(place, overtaken, [Item("a", "a", "1", {source: source.identity()})])
    assert "changed while" in row.reason and not (place / "files").files()


def test_an_interrupted_item_is_not_taken_for_finished(place):
    def interrupted(item):
        writer(place)(item)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        execute(place, interrupted, [Item("a", "a", "1")])
    assert read_status(place)[0].status == "failed"
    assert execute(place, writer(place), [Item("a", "a", "1")])[0].status == "done"
