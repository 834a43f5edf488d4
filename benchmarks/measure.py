"""What the benchmarks share: the test data, whole-process timing, and the report."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from infra.environment import THREAD_VARIABLES, set_defaults
from tasks.runner.status import exit_code, summary

PEERS = os.getenv("QUICKMRI_PEERS", ".peers/bin/python")
ONE_THREAD = dict.fromkeys(THREAD_VARIABLES, "1")


def data() -> Path:
    """Return the folder of test scans."""
    if "QUICKMRI_TEST_DATA" not in os.environ:
        raise SystemExit("set QUICKMRI_TEST_DATA to the folder of test scans")
    return Path(os.environ["QUICKMRI_TEST_DATA"]).resolve()


def score(*arguments: object) -> dict[str, float]:
    """Run the independent scorer that lies beside the test data, and return its figures."""
    return dict(json.loads(subprocess.check_output([sys.executable, data().parent / "score.py", *map(str, arguments)])))


def peer(script: str, *arguments: object) -> Any:
    """Run a script of this folder in the peers' environment, on one thread, and read its last line as JSON."""
    command = [PEERS, str(Path(__file__).with_name(script)), *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | ONE_THREAD).splitlines()[-1])


@dataclass(frozen=True)
class Cost:
    seconds: float
    core_seconds: float
    """The CPU time of the command and of all that it starts."""
    peak_gb: float
    """The peak memory of its largest process."""
    driver_gb: float


def quickmri(*arguments: object) -> Cost:
    """Run a command as a process of its own, and return what it cost."""
    start = time.perf_counter()
    process = psutil.Popen([sys.executable, "-m", "flows", *map(str, arguments)], stdout=sys.stderr)
    used: dict[int, float] = {}
    peaks: dict[int, float] = {}
    while process.poll() is None:
        with suppress(psutil.Error):
            for each in [process, *process.children(recursive=True)]:
                with suppress(psutil.Error, OSError, IndexError):
                    used[each.pid] = sum(each.cpu_times()[:2])
                    kilobytes = Path(f"/proc/{each.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                    peaks[each.pid] = int(kilobytes) * 1024 / 1e9
        with suppress(psutil.TimeoutExpired):
            process.wait(0.4)
    if process.returncode:
        raise SystemExit(f"quickmri {arguments[0]} exited with {process.returncode}")
    return Cost(time.perf_counter() - start, sum(used.values()), max(peaks.values()), peaks[process.pid])


def stages(out: Path, **sections: Any) -> None:
    """Run a configuration in this process, where only its results are of interest."""
    from flows.config import RunConfig
    from flows.pipeline import run_pipeline

    rows = run_pipeline(RunConfig.model_validate({"out": str(out), **sections}))
    if exit_code(rows):
        raise SystemExit("\n".join(summary(rows)))


def main(*parts: Callable[[Path], dict[str, Any]]) -> None:
    """Run the parts of a benchmark that its command line names, as OUT [PART ...], or else all of them."""
    set_defaults()
    named = {part.__name__: part for part in parts}
    if len(sys.argv) < 2 or not named.keys() >= set(sys.argv[2:]):
        raise SystemExit(f"usage: OUT [{' '.join(named)}]")
    for name in sys.argv[2:] or named:
        report({name: named[name](Path(sys.argv[1]).resolve() / name)})


def report(figures: dict[str, Any]) -> None:
    """Print the figures as JSON, to four digits."""

    def rounded(value: Any) -> Any:
        if isinstance(value, dict | Cost):
            return {key: rounded(each) for key, each in (value if isinstance(value, dict) else vars(value)).items()}
        if isinstance(value, list):
            return [rounded(each) for each in value]
        return float(f"{value:.4g}") if isinstance(value, float) else value

    print(
        json.dumps({"machine": f"{platform.machine()}, {os.cpu_count()} cores", **rounded(figures)}, indent=2),
        flush=True,
    )
