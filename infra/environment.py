"""Settings of a process: its environment, its working folder, its signals, its threads and its memory."""

import ctypes
import importlib
import os
import platform
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
}
_TUNING = {
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120",
    "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for torch's large tensors.
}
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)
"""The numerical libraries read their number of threads from these when they are imported."""
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# These name files, and must keep doing so from another folder.
_AWS_FILES = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE", "AWS_WEB_IDENTITY_TOKEN_FILE")


def set_defaults() -> None:
    """Turn telemetry off unless the user has chosen otherwise, and keep loopback traffic away from any proxy.

    Call this before importing Ray or Prefect.
    """
    for name, value in (_NO_TELEMETRY | _TUNING).items():
        os.environ.setdefault(name, value)
    exempt = os.getenv("no_proxy") or os.getenv("NO_PROXY") or ""
    if any(name.lower() in _PROXIES for name in os.environ):
        hosts = dict.fromkeys([*filter(None, exempt.split(",")), "localhost", "127.0.0.1"])
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if "*" in hosts else ",".join(hosts)))


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for as long as the context lasts."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _prefect_home(folder: Path) -> dict[str, str]:
    """Return the variables that move Prefect's database into a folder, if the user's home cannot be written to."""
    home = Path.home() / ".prefect"
    if "PREFECT_HOME" in os.environ or os.access(home if os.path.isdir(home) else home.parent, os.W_OK):
        return {}
    profiles = os.getenv("PREFECT_PROFILES_PATH", str(home / "profiles.toml"))
    return {"PREFECT_HOME": str(folder / ".prefect"), "PREFECT_PROFILES_PATH": profiles}


@contextmanager
def private_folder() -> Iterator[Path]:
    """Work from an empty folder, since Ray and Prefect would import a user's `models.py` from the current one."""
    files = {name: os.path.abspath(os.path.expanduser(os.environ[name])) for name in _AWS_FILES if os.getenv(name)}
    before = os.getcwd()
    with tempfile.TemporaryDirectory(prefix="qmri", ignore_cleanup_errors=True) as folder, variables(files):
        os.chdir(folder)
        try:
            with variables(_prefect_home(Path(folder))):
                yield Path(folder)
        finally:
            with suppress(FileNotFoundError):  # A second Ray node on this machine deletes a job's folder to unpack it.
                os.chdir(before)


@contextmanager
def own_signals() -> Iterator[None]:
    """Restore the signal handlers afterwards, since those that Ray installs would skip quickmri's clean-up."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler)


def cores() -> int:
    """Return the number of cores that this process may use, within its container's quota."""
    from dask.system import cpu_count

    return int(cpu_count())


def limit_threads(count: int) -> None:
    """Hold the numerical libraries loaded so far to a worker's share of the cores."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(count)
    # A module is listed as soon as a thread begins to import it. Importing it here waits until it is whole.
    if "torch" in sys.modules:
        importlib.import_module("torch").set_num_threads(count)
    if "SimpleITK" in sys.modules:
        importlib.import_module("SimpleITK").ProcessObject.SetGlobalDefaultNumberOfThreads(count)


def keep_freed_memory() -> None:
    """Have glibc keep freed memory for reuse.

    By default it returns large blocks at once, and faulting them in again can cost more than the work done on them.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, 2**27), (_M_TRIM_THRESHOLD, 2**29)):
            ctypes.CDLL(None).mallopt(option, value)
