"""One Ray connection per run: to the cluster that we are on, or to a private one on loopback."""

import os
import secrets
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from infra.environment import cores, own_signals, private_folder, variables
from infra.errors import InputError

_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Also read on Linux: listen on loopback only.
    "GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0",
    "RAY_worker_niceness": "0",  # At the default, workers starve on a busy machine.
}


def on_ray_cluster() -> bool:
    """Whether this is a Ray job, or the user has pointed us at a cluster."""
    return os.getenv("RAY_ADDRESS", "local") != "local"


@contextmanager
def _private_home() -> Iterator[Path]:
    """Ray asks cloud metadata addresses at start-up unless the home folder holds a cluster file."""
    home = Path.home()
    with private_folder() as folder:
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        (folder / ".ray").mkdir(0o700)
        (folder / ".ray/auth_token").touch(0o600)
        (folder / ".ray/auth_token").write_text(secrets.token_hex(32))
        for name in (".aws", ".cache"):
            if (home / name).exists():
                (folder / name).symlink_to(home / name)
        with variables({"HOME": str(folder)} | {k: v for k, v in _LOCAL.items() if k not in os.environ}):
            yield folder


@contextmanager
def ray_session() -> Iterator[None]:
    with ExitStack() as stack:
        local = {}
        if not on_ray_cluster():
            stack.enter_context(_private_home())
            local = {"address": "local", "num_cpus": cores(), "include_dashboard": False}
        import ray

        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            with own_signals():
                ray.init(logging_level="error", log_to_driver=False, **local)
        yield


def cluster_size() -> tuple[float, int]:
    """CPUs and GPUs."""
    import ray

    resources = ray.cluster_resources()
    return resources.get("CPU", 0.0), int(resources.get("GPU", 0))


def require_resources(gpu: bool) -> None:
    """Ray itself would wait for them without end."""
    cpus, gpus = cluster_size()
    if not cpus or (gpu and not gpus):
        raise InputError(
            f"Ray has {cpus:g} CPUs and {gpus} GPUs here, and this run needs {'a GPU' if cpus else 'a CPU'}"
        )


def require_visible(paths: Collection[str]) -> None:
    """A node that cannot see a folder would quietly write its results to its own disk."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def look() -> dict[str, float | None]:
        return {path: os.path.getmtime(path) if os.path.exists(path) else None for path in paths}

    here, task = look(), ray.remote(num_cpus=0)(look)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")] if paths else []
    asked = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n["NodeID"], soft=True)).remote() for n in nodes
    ]
    for node, there in zip(nodes, ray.get(asked), strict=True):
        if unseen := [path for path in paths if there[path] != here[path]]:
            raise InputError(
                f"the Ray node {node['NodeManagerAddress']} cannot see {unseen[0]}; use S3 or a shared disk"
            )


def node_cpus() -> float:
    """Of the smallest node that has any: a share of this size fits wherever it is placed."""
    import ray

    return float(min(cpus for node in ray.nodes() if node["Alive"] and (cpus := node["Resources"].get("CPU"))))


def rounded_share(share: float) -> float:
    """Ray takes whole numbers above one, and a few decimals below."""
    return float(int(share)) if share >= 1 else int(share * 1000) / 1000
