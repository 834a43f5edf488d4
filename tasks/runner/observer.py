"""How a run tells of itself while it goes: here on the terminal. The Prefect flows have their own."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from infra.logs import LOG


class Observer:
    def stage(self, name: str, work: Callable[[], None]) -> None:
        LOG.info("%s starts", name)
        work()

    def say(self, message: str) -> None:
        LOG.warning("%s", message)
        print(f"quickmri: {message}", file=sys.stderr, flush=True)

    @contextmanager
    def progress(self, title: str, total: float, counted: bool = True) -> Iterator[Callable[[float], None]]:
        """Yields a function that takes how much is complete."""
        columns = [*Progress.get_default_columns(), *([MofNCompleteColumn()] if counted else [])]
        console = Console(stderr=True)
        with Progress(*columns, console=console, refresh_per_second=2, speed_estimate_period=600) as progress:
            bar, tenths = progress.add_task(title, total=total), 0

            def show(completed: float) -> None:
                nonlocal tenths
                progress.update(bar, completed=completed)
                # A job's log shows no bar until it is full, so long stages get a line at each tenth.
                task, before, tenths = progress.tasks[0], tenths, int(10 * completed / total)
                if not console.is_terminal and before < tenths < 10 and (task.time_remaining or 0) > 60:
                    console.print(f"{title}: {tenths}0%, about {(task.time_remaining or 0) / 60:.0f} minutes left")

            yield show
