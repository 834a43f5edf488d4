"""Random sequences of commands, edits and kills among a user's files. Nothing may be lost, or wrongly called done.

QUICKMRI_TEST_MINUTES=30 runs each backend for that long, with new seeds.
"""

import json
import os
import tempfile
import time
import uuid
from contextlib import ExitStack, suppress
from itertools import count

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from flows.config import RunConfig
from flows.pipeline import run_pipeline
from infra.errors import InputError
from infra.storage import DiskLocation, locate
from tasks.clean import clean
from tasks.methods.bundle import open_bundle
from tasks.simulated_set import open_simulated_set
from tests.cohorts import anat, contents, remove
from tests.stand_ins import BROKEN, add_scan, other_model, result_file, stand_ins, stored_value, value_for

LABELS, COHORTS = st.sampled_from("123"), st.sampled_from(["in", "in", "other"])
KILLS = st.none() | st.integers(0, 40)
"""After this many writes and deletions the process dies: from then on it changes nothing."""
PLANTED = [
    *("out/notes.txt", "out/report.html", "out/.bidsignore", "out/sub-1/anat/mine.nii.gz", "out/figures/mine.jpg"),
    *("out/sub-3/anat/sub-3_acq-moled_desc-recon_T2map.nii.gz", "out/stale/mine.txt"),
    "out/stale/sub-1/anat/sub-1_acq-moled_desc-recon_T2map.nii.gz",
    *("set/samples.zarr/mine.txt", "set/samples.zarr/t2/c/1/0/0", "set/templates/mine.zarr/zarr.json"),
    *("trained/model/notes.txt", "trained/training.tsv", "trained/model/bundle.json"),
    *("work/training/sub-1/anat/sub-1_T1w.nii.gz", "work/preprocess/mine.zarr/zarr.json", "work/records/mine.json"),
]


class Killed(BaseException):
    pass


class Session(RuleBasedStateMachine):
    def __init__(self, bucket, models):
        super().__init__()
        self.stack = ExitStack()
        self.root = (
            bucket / uuid.uuid4().hex if bucket else locate(self.stack.enter_context(tempfile.TemporaryDirectory()))
        )
        self.models, self.planted, self.edited, self.serial = models, {}, [], count()
        self.scans, self.source, self.ever_written = {}, {}, set()
        for cohort in ("in", "other"):
            for label in "12":
                self.scan(cohort, label, False)

    def teardown(self):
        """Whatever has happened, moving one's own files away and giving --overwrite leads to a complete result."""
        with self.stack:
            for path in self.planted:
                (self.root / path).delete()
            for path, content in contents(self.root / "out").items():
                if content in self.edited:  # The edited half of a killed run's result counts as the user's own file.
                    (self.root / f"out/{path}").delete()
            self.planted.clear()
            self.edited.clear()
            self.scan("in", "1", False)
            self.infer("in", 0, ["1"], True, False, None)
            assert stored_value(self.root / "out", "1") == value_for(self.scans["in", "1"], open_bundle("se-moled").key)
            self.simulate(0, 4, True, None)
            self.train(1, True, None)
            assert self.model() == b"1 steps" and self.samples()

    def command(self, work, kill, changes_nothing=False):
        """Run a command, check what holds for every command, and return its rows and the files from before it."""
        before, changes, rows = contents(self.root), count(), []

        def guarded(original):
            def change(*arguments):
                if kill is not None and next(changes) >= kill:
                    raise Killed
                return original(*arguments)

            return change

        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            for name in ("write", "delete"):
                patch.setattr(type(self.root), name, guarded(getattr(type(self.root), name)))
            try:
                rows = work()
            except InputError:
                changes_nothing = True
        after = contents(self.root)
        self.ever_written |= after.keys() - before.keys()
        assert not changes_nothing or after == before
        assert all(after.get(path) == content for path, content in self.planted.items())
        assert all(content in after.values() for content in self.edited)
        kept = ("in/", "other/", "out/stale/")
        assert all(after.get(path) == content for path, content in before.items() if path.startswith(kept))
        return rows, before, after

    def run(self, out, kill, dry_run=False, **sections):
        options = {"out": (self.root / out).url, "work": (self.root / "work").url, "dry_run": dry_run}
        rows, before, after = self.command(lambda: run_pipeline(RunConfig(**options, **sections)), kill, dry_run)
        others = tuple(f"{folder}/" for folder in ("out", "set", "trained") if folder != out)
        assert all(after.get(path) == content for path, content in before.items() if path.startswith(others))
        return rows, before, after

    def model(self):
        with suppress(InputError):
            return open_bundle((self.root / "trained").url).weights

    def samples(self):
        with suppress(InputError):
            return open_simulated_set(self.root / "set").samples, (self.root / "set/samples.zarr/t2/c/0/0/0").read()[:6]

    @rule(path=st.sampled_from(PLANTED))
    def plant(self, path):
        if not (self.root / path).exists() and path not in self.ever_written:
            self.planted[path] = f"mine {next(self.serial)}".encode()
            (self.root / path).write(self.planted[path])

    @precondition(lambda self: self.planted)
    @rule()
    def take_back(self):
        (self.root / self.planted.popitem()[0]).delete()

    @rule(cohort=COHORTS, label=LABELS, broken=st.booleans())
    def scan(self, cohort, label, broken):
        self.scans[cohort, label] = BROKEN * broken + b"scan %04d" % next(self.serial)
        add_scan(self.root / cohort, label, self.scans[cohort, label])

    @rule(cohort=COHORTS, label=st.sampled_from("23"))
    def withdraw(self, cohort, label):
        self.scans.pop((cohort, label), None)
        anat(self.root / cohort, label, "acq-moled_T2w.nii").delete()

    @rule(label=LABELS, delete=st.booleans())
    def touch_a_result(self, label, delete):
        file = result_file(self.root / "out", label)
        if file.exists() and file.read() not in (*self.planted.values(), *self.edited):
            if delete:
                file.delete()
            else:
                self.edited.append(f"edited {next(self.serial)}".encode())
                file.write(self.edited[-1])

    @rule()
    def lose_the_work_area(self):
        remove(self.root / "work")
        self.planted = {path: content for path, content in self.planted.items() if not path.startswith("work/")}

    @rule(
        cohort=COHORTS,
        model=st.sampled_from([0, 0, 1]),
        labels=st.lists(LABELS, max_size=1),
        overwrite=st.booleans(),
        dry_run=st.sampled_from([False, False, False, True]),
        kill=KILLS,
    )
    def infer(self, cohort, model, labels, overwrite, dry_run, kill):
        out, key = self.root / "out", open_bundle(self.models[model]).key
        section = {"model": self.models[model], "protocol": "se-moled", "overwrite": overwrite}
        rows, before, after = self.run(
            "out", kill, dry_run, cohort=(self.root / cohort).url, participant_label=labels, infer=section
        )
        finished = {row.subject for row in rows if row.status in ("done", "reused") and not dry_run}
        for label in finished:
            assert stored_value(out, label) == value_for(self.scans[cohort, label], key)
        for label in "123":
            path = result_file(out, label).url.removeprefix(f"{self.root}/")
            if path in before and before[path] not in after.values():
                made_from = self.source[before[path]]
                assert path in after, "a result may be replaced, but never just deleted"
                record = json.loads(before[f"out/.quickmri/records/infer-T2map/sub-{label}_acq-moled.json"])
                was_rescanned = made_from[:2] == (cohort, key) and made_from[2] != self.scans[cohort, label]
                assert overwrite or was_rescanned or record["pending"], "only an unfinished result may just be redone"
            if path in after and after[path] != before.get(path):
                self.source[after[path]] = cohort, key, self.scans[cohort, label]
        shown = [after.get(result_file(out, label).url.removeprefix(f"{self.root}/")) for label in "123"]
        assert not finished or {self.source[each][1] for each in shown if each in self.source} == {key}

    @rule(seed=st.integers(0, 1), samples=st.sampled_from([4, 60]), overwrite=st.booleans(), kill=KILLS)
    def simulate(self, seed, samples, overwrite, kill):
        before, section = self.samples(), {"protocol": "se-moled", "heads": 4, "out": (self.root / "set").url}
        rows, *_ = self.run("set", kill, simulate=section | {"seed": seed, "samples": samples, "overwrite": overwrite})
        now = self.samples()
        if rows:
            assert now[0] >= samples and now[1] == b"seed %d" % seed
        if before and not overwrite:
            assert (self.root / "set/samples.zarr/t2/c/0/0/0").read()[:6] == before[1]
            assert kill is not None or now[0] >= before[0]
        elif before and not now:
            assert kill is not None

    @precondition(samples)
    @rule(steps=st.integers(1, 2), overwrite=st.booleans(), kill=KILLS)
    def train(self, steps, overwrite, kill):
        before, section = self.model(), {"data": (self.root / "set").url, "out": (self.root / "trained").url}
        rows, *_ = self.run("trained", kill, train={"mapping": section | {"steps": steps, "overwrite": overwrite}})
        assert not rows or self.model() == b"%d steps" % steps
        assert overwrite or not before or self.model() == before

    @rule(out=st.sampled_from(["out", "trained"]), dry_run=st.booleans(), kill=KILLS)
    def clean(self, out, dry_run, kill):
        _, before, after = self.command(
            lambda: clean(self.root / out, self.root / "work", dry_run, print), kill, dry_run
        )
        assert all(after.get(path) == content for path, content in before.items() if not path.startswith("work/"))


def test_no_sequence_of_commands_edits_and_kills_loses_a_file(place, tmp_path):
    bucket, models = None if isinstance(place, DiskLocation) else place, ["se-moled", other_model(locate(tmp_path))]
    minutes = float(os.getenv("QUICKMRI_TEST_MINUTES", 0))
    deadline = time.monotonic() + 60 * minutes
    size = settings(max_examples=2 if bucket else 8, stateful_step_count=25, derandomize=False)
    with stand_ins():
        for number in count(int(time.time()) if minutes else 0):
            run_state_machine_as_test(seed(number)(lambda: Session(bucket, models)), settings=size)
            if time.monotonic() > deadline:
                break
