import os
import re
import shutil
import subprocess
import time

import pytest
import ray
import torch

from infra.errors import InputError
from infra.executors.on_ray import RayExecutor
from infra.ray_cluster import require_visible
from infra.ray_resources import Allocation, usable_resources
from tasks.train.on_ray_train import allocate_trainers
from tests.cohorts import anat
from tests.operations.conftest import ON_CLUSTERS, Study
from tests.servers import BIN, REPOSITORY


def test_a_ray_job_from_s3_to_s3_gives_the_local_results(bucket, tmp_path, undisturbed, ray_nodes, quickmri):
    study, cluster = Study(bucket, tmp_path), ray_nodes(dashboard=True)
    command = [BIN / "ray", "job", "submit", "--address", cluster.url, "--working-dir", ".", "--"]
    done = subprocess.run([*command, "python", "-m", "flows", "run", study.config], cwd=REPOSITORY)
    assert done.returncode == 0
    study.assert_results(undisturbed)

    # Handed over, a run shows the job's log and ends as the job does.
    anat(bucket / "in", "3", "acq-moled_T2w.nii").write(b"damaged")
    arguments = "infer", bucket / "in", tmp_path / "hand ed", "--model", "se-moled", "--protocol", "se-moled"
    done = quickmri(*arguments, "--ray-jobs", cluster.url)
    assert done.returncode == 1 and done.stderr.count("infer: 2 done, 1 failed") == 2, done.stderr
    done = quickmri(*arguments, "--ray-jobs", cluster.url, "--require-gpu")
    assert done.returncode == 2 and "needs a GPU" in done.stderr.splitlines()[-1], done.stderr


def test_gpus_are_shared_out_and_unseen_paths_refused(ray_nodes, tmp_path, monkeypatch):
    cluster = ray_nodes(num_gpus=1)
    monkeypatch.chdir(tmp_path)
    with ray.init(cluster.address):
        said = []
        if not torch.cuda.is_available():
            assert not usable_resources(said.append).total_gpus and "using the CPUs" in said[0]
        # From here on the GPUs are taken to work. The workers get the replaced check along with their class.
        monkeypatch.setattr("infra.ray_resources._cuda_problem_of_cluster", lambda _: None)
        monkeypatch.setattr("infra.executors.on_ray.require_cuda", lambda: None)
        placed = dict(
            RayExecutor(None, 120, "inference")(
                lambda _: time.sleep(10) or (ray.get_runtime_context().get_node_id(), os.getpid(), ray.get_gpu_ids()),
                range(8),
            )
        )
        nodes, processes, gpus = zip(*placed.values(), strict=True)
        assert len(set(nodes)) == 2 and len(set(processes)) > 2 and all(gpus)
        assert allocate_trainers(usable_resources(), None) == Allocation(2, 1, 1)
        (tmp_path / "private").touch()
        require_visible([str(tmp_path / "private")])
        with pytest.raises(InputError, match="cannot see"):  # This path means another folder in each process.
            require_visible(["/proc/self/cwd/private"])


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_demo_connects_to_loopback_only(tmp_path):
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg",
        "-s",
        "0",
        "-o",
        tmp_path / "trace",
    ]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RAY_", "PREFECT_"))
    }
    assert (
        subprocess.run([*trace, BIN / "quickmri", "demo", tmp_path / "demo"], env=environment | ON_CLUSTERS).returncode
        == 0
    )
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', (tmp_path / "trace").read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
