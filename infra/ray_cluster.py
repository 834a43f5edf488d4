"""The Ray connection of a run: to the cluster that it is on, or to a private one on loopback."""

import os
import secrets
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from infra.environment import LOOPBACK_INTERFACE, cores, own_signals, private_folder, variables
from infra.errors import InputError

_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Also read on Linux: listen on loopback only.
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "RAY_worker_niceness": "0",  # At the default, workers starve on a busy machine.
}
_TOKEN = secrets.token_hex(32)
"""Ray reads its token once in a process, so each private Ray that the process starts must have the same."""
LONGEST_TEMPORARY_FOLDER = 32
"""The path of a Unix socket holds 103 bytes on macOS and 107 on Linux, and Ray's own part of it takes about 70."""


def on_ray_cluster() -> bool:
    """Return whether this process is a Ray job, or the user has named a cluster."""
    return os.getenv("RAY_ADDRESS", "local") != "local"


@contextmanager
def private_home() -> Iterator[Path]:
    """Give a local Ray a home folder of its own, with a token and an empty cluster file.

    Without that file, Ray asks cloud metadata addresses at start-up.
    """
    home = Path.home()
    with private_folder() as folder:
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        (folder / ".ray").mkdir(0o700)
        (folder / ".ray/auth_token").touch(0o600)
        (folder / ".ray/auth_token").write_text(_TOKEN)
        for name in (".aws", ".cache"):
            if (home / name).exists():
                (folder / name).symlink_to(home / name)
        with variables({"HOME": str(folder)} | {k: v for k, v in _LOCAL.items() if k not in os.environ}):
            yield folder


@contextmanager
def _short_temporary_folders() -> Iterator[None]:
    """Reach temporary folders whose paths are too long for sockets, as under Slurm, through links in /tmp.

    The files still go where the user or the scheduler wants them.
    """
    tempfile.gettempdir()  # Python remembers its first answer, which must not be a link that will be gone.
    folders = {name: os.path.abspath(os.environ[name]) for name in ("TMPDIR", "RAY_TMPDIR") if os.getenv(name)}
    with ExitStack() as stack:
        for name, folder in folders.items():
            if len(os.fsencode(folder)) > LONGEST_TEMPORARY_FOLDER:
                try:
                    os.makedirs(folder, exist_ok=True)
                    link = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qmri", dir="/tmp")), "t")
                    link.symlink_to(folder)
                except OSError as error:
                    raise InputError(
                        f"{name} is too long for Ray's sockets, and no link to it can be made in /tmp "
                        f"({error.strerror}); set it to a path of at most {LONGEST_TEMPORARY_FOLDER} characters"
                    ) from None
                stack.enter_context(variables({name: str(link)}))
        yield


@contextmanager
def ray_session() -> Iterator[None]:
    """Connect to Ray for as long as the context lasts. Without a cluster, start a private one on this machine."""
    with ExitStack() as stack:
        local = {}
        if not on_ray_cluster():
            stack.enter_context(_short_temporary_folders())
            stack.enter_context(private_home())
            local = {"address": "local", "num_cpus": cores(), "include_dashboard": False}
        import ray

        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            with own_signals():
                ray.init(logging_level="error", log_to_driver=False, **local)
        yield


def require_visible(paths: Collection[str]) -> None:
    """Refuse files that some node does not see as this process does: it would write results to its own disk."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def modification_times() -> dict[str, float | None]:
        return {path: os.path.getmtime(path) if os.path.exists(path) else None for path in paths}

    here, task = modification_times(), ray.remote(num_cpus=0)(modification_times)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")] if paths else []
    placements = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes]
    answers = ray.get([task.options(scheduling_strategy=placement).remote() for placement in placements])
    for node, there in zip(nodes, answers, strict=True):
        if unseen := [path for path in paths if there[path] != here[path]]:
            raise InputError(
                f"the Ray node {node['NodeManagerAddress']} cannot see {unseen[0]}; use S3 or a shared disk"
            )
