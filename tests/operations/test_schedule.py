import json
import os
import time
import urllib.request

from infra.storage import locate
from tasks.runner.overview import Overview
from tests import servers
from tests.cohorts import QUICK, add_subject
from tests.operations.conftest import add_moled_slice


def test_a_schedule_processes_what_is_new_and_settled_and_a_training_deploys(tmp_path):
    root = locate(tmp_path)

    def arrive(label, hours_ago):
        add_moled_slice(root / "staging", label)
        for path in (tmp_path / f"staging/sub-{label}/anat").iterdir():
            os.utime(path, (time.time() - 3600 * hours_ago,) * 2)
        (tmp_path / "in").mkdir(exist_ok=True)
        (tmp_path / f"staging/sub-{label}").rename(tmp_path / f"in/sub-{label}")

    def latest_run_gave(**expected):
        return {f"s{row.subject}": row.status for row in Overview.read(root / "out").latest} == expected

    arrive("1", 1)
    (root / "nightly.yaml").write(b"out: out\ncohort: in\ninfer: {model: se-moled}")
    with servers.prefect(tmp_path) as prefect:
        prefect.deploy(root / "nightly.yaml")
        nightly = next(each["id"] for each in prefect.listed("deployments") if each["name"] == "nightly")
        url = f"{prefect.variables['PREFECT_API_URL']}/deployments/{nightly}/schedules"
        often = json.dumps([{"schedule": {"interval": 20}}]).encode()
        schedule = json.load(
            urllib.request.urlopen(urllib.request.Request(url, often, {"Content-Type": "application/json"}))
        )
        worker = servers.BIN / "prefect", "worker", "start", "--pool", "quickmri"
        with servers.running(
            *worker, env=os.environ | prefect.variables | {"PATH": f"{servers.BIN}:{os.environ['PATH']}"}
        ):
            servers.eventually(lambda: latest_run_gave(s1="done"), 300)
            arrive("3", 0)
            arrive("2", 1)
            servers.eventually(lambda: latest_run_gave(s1="reused", s2="done", s3="skipped"), 300)
            for path in (tmp_path / "in/sub-3/anat").iterdir():
                os.utime(path, (time.time() - 3600,) * 2)
            servers.eventually(lambda: latest_run_gave(s1="reused", s2="reused", s3="done"), 300)
            stop = urllib.request.Request(f"{url}/{schedule[0]['id']}", method="DELETE")
            servers.eventually(lambda: urllib.request.urlopen(stop))  # A busy SQLite answers 503.

            add_subject(root / "pairs", "1", 1)
            parameters = {
                "out": f"{root}/trained",
                "cohorts": [f"{root}/pairs"],
                "settings": {"steps": 2},
                "preprocess": QUICK,
            }
            prefect.command(
                "deployment", "run", "train-recon/train-recon", "--params", json.dumps(parameters), "--watch"
            )
            assert (root / "trained/model/bundle.json").read_json()["training"]["steps"] == 2

        runs = [
            each
            for each in prefect.listed("flow_runs")
            if each["deployment_id"] == nightly and each["state_type"] == "COMPLETED"
        ]
        times = [
            each[name]
            for each in sorted(runs, key=lambda each: each["start_time"])
            for name in ("start_time", "end_time")
        ]
        assert len(runs) >= 3 and times == sorted(times) and all(each["auto_scheduled"] for each in runs)
        assert any(each["name"].startswith("infer") for each in prefect.listed("task_runs"))
