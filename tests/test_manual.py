"""The manual says what the code does. `python -m tests.test_manual` writes docs/limits.md anew."""

import importlib
import re

from infra.storage import locate
from tasks.cohort.discovery import discover
from tasks.quality import Figures, Limit
from tasks.runner.items import Selection
from tasks.runner.run import Run
from tasks.settings import RunOptions
from tests.cohorts import add_subject
from tests.servers import REPOSITORY

LIMITS = REPOSITORY / "docs/limits.md"
INTRODUCTION = """# Limits of quality figures

A result whose figure is past the first limit is [done with a doubt](outputs.md#three-outcomes), and one past the
second fails. Sidecars give the figures under `Quality`. The limits come from a few sound scans and planted faults.
"""


def limits_page():
    lines = [INTRODUCTION]
    for path in sorted(REPOSITORY.glob("tasks/**/*.py")):
        if "(Figures)" not in path.read_text():
            continue
        module = importlib.import_module(".".join(path.relative_to(REPOSITORY).with_suffix("").parts))
        for kind in (kind for kind in Figures.__subclasses__() if kind.__module__ == module.__name__):
            rows = []
            for name, field in kind.model_fields.items():
                for limit in (each for each in field.metadata if isinstance(each, Limit)):
                    side = "over" if limit.doubt > limit.sound else "under"
                    failure = "" if limit.failure is None else f"{side} {limit.failure:g}"
                    about = " ".join((field.description or "").split())
                    rows.append(f"| `{name}` | {about} | {side} {limit.doubt:g} | {failure} | {limit.meaning} |")
            title = (kind.__doc__ or kind.__name__).splitlines()[0].rstrip(".")
            heading = [
                f"## {title}\n",
                "| Figure | What it is | Doubt | Failure | What that suggests |",
                "|---" * 5 + "|",
            ]
            lines += [*heading, *rows, ""] if rows else []
    return "\n".join(lines)


def test_the_page_of_limits_is_current():
    assert LIMITS.read_text() == limits_page()


def test_the_example_of_a_new_stage_runs_and_is_reused(tmp_path, no_cluster):
    root, names = locate(tmp_path), {}
    exec(re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/architecture.md").read_text(), re.DOTALL)[1], names)
    add_subject(root / "in", "1", 1)
    for status in ("done", "reused"):
        with Run(root / "out", RunOptions()) as run:
            run.begin()
            run.complete(names["count_stage"](Selection(discover(str(root / "in")), root / "in"), run.out))
        assert [row.status for row in run.rows] == [status]
    assert int((root / "out/counts/sub-1.txt").read()) == 80 * 96 * 40


if __name__ == "__main__":
    LIMITS.write_text(limits_page())
