"""A small study that passes every stage of both methods, and the servers to run it on."""

import json
import os
import signal
import subprocess
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

from infra.environment import variables
from infra.ray_cluster import private_home
from infra.storage import Location, locate
from tasks.demo.cohort import moled_exam
from tasks.protocols.loading import load_protocol
from tests.cohorts import QUICK, add_subject, anat, load, save
from tests.servers import BIN, eventually, free_port

# What a stage leaves in OUT once it is under way, and has more to do.
SIGNS = {
    "preprocess": "work/.quickmri/records/preprocess",
    "train": "work/training/",
    "simulate": "simulated/samples.zarr/kspace/c/",
    "infer": ".quickmri/records/infer",
}
ON_CLUSTERS = {"RAY_ADDRESS": "local"}
"""The study is so small that it would otherwise run in plain processes."""

_PATIENT_DASHBOARD = {
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "300",
}


def add_moled_slice(cohort, label):
    scan, _, affine = moled_exam(2, load_protocol("se-moled"), 1)
    save(anat(cohort, label, "acq-moled_T2w.nii"), scan, affine)
    anat(cohort, label, "acq-moled_T2w.json").write_json({"MOLEDProtocol": "se-moled", "SliceThickness": 4})


def _as_in_a_terminal():
    """A shell's background jobs ignore Ctrl-C, and would pass that on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@dataclass
class Study:
    root: Location
    folder: object

    def __post_init__(self):
        for label in "123":
            add_subject(self.root / "in", label, 1)
            add_moled_slice(self.root / "in", label)
        self.out = self.root / "out"

    @property
    def config(self):
        config = {
            "out": self.out.url,
            "cohort": (self.root / "in").url,
            "workers": 2,
            "preprocess": QUICK,
            "simulate": {"protocol": "se-moled", "samples": 110, "heads": 2},
            "train": {"recon": {"steps": 20, "batch": 2, "network": "compact"}, "mapping": {"steps": 4, "batch": 2}},
            "infer": {"protocol": "se-moled", "retrospective": True},
        }
        (self.root / "run.yaml").write(json.dumps(config).encode())
        return (self.root / "run.yaml").url

    def start(self, **variables):
        with open(self.folder / "output.txt", "a") as output:
            command = [BIN / "quickmri", "run", self.config]
            return subprocess.Popen(
                command,
                env=os.environ | variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=_as_in_a_terminal,
            )

    def reach(self, stage, process):
        def under_way():
            return process.poll() is not None or any(path.startswith(SIGNS[stage]) for path in self.out.files())

        eventually(under_way, 400)
        assert process.poll() is None, f"the run ended before {stage}: {self.output}"

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()

    def finish(self, process, **variables):
        """Require the run to succeed by itself, or when it is started once more."""
        assert process.wait(900) == 0 or self.start(**variables).wait(900) == 0, self.output

    def images(self):
        paths = (path for path in self.out.files(lambda folder: folder.startswith("sub-")) if path.endswith(".nii.gz"))
        return {path: load(self.out / path).get_fdata() for path in paths}

    def assert_results(self, expected):
        found = self.images()
        assert found.keys() == expected.keys() and sum("desc-recon" in path for path in found) >= 6
        for path, voxels in expected.items():
            assert np.abs(found[path] - voxels).mean() <= 1e-3 * np.abs(voxels).mean(), path


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    study = Study(locate(folder := tmp_path_factory.mktemp("undisturbed")), folder)
    assert study.start().wait(900) == 0, study.output
    return study.images()


@pytest.fixture
def study(tmp_path, undisturbed):
    """Afterwards, no process that it started may be left."""
    os.environ["QUICKMRI_TEST_MARK"] = mark = str(tmp_path)
    yield Study(locate(tmp_path), tmp_path)
    del os.environ["QUICKMRI_TEST_MARK"]

    def left():
        marked = (each.info for each in psutil.process_iter(["environ", "cmdline", "status"]))
        return [each["cmdline"] for each in marked if (each["environ"] or {}).get("QUICKMRI_TEST_MARK") == mark]

    try:
        eventually(lambda: not left(), 90)
    except AssertionError:
        pytest.fail(f"left behind: {left()}")


@pytest.fixture
def ray_nodes():
    """Starts a cluster of two nodes on loopback, with the resources given to each."""
    with private_home(), variables({"PATH": f"{BIN}:{os.environ['PATH']}", **_PATIENT_DASHBOARD}):
        from ray.cluster_utils import Cluster

        clusters = []

        def start(dashboard=False, **resources):
            port = free_port()
            clusters.append(cluster := Cluster())
            cluster.resources, cluster.url = {"num_cpus": 1, **resources}, f"http://127.0.0.1:{port}"
            cluster.add_node(include_dashboard=dashboard, dashboard_port=port, **cluster.resources)
            # Nodes that share this folder would each unpack a job's code there, deleting what the other runs from.
            cluster.resources["runtime_env_dir_name"] = "runtime_resources_of_second_node"
            cluster.second = cluster.add_node(**cluster.resources)
            return cluster

        yield start
        for cluster in clusters:
            cluster.shutdown()
