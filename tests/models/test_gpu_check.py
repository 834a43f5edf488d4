import json

import pytest
import torch

from benchmarks import gpu_check


def test_the_gpu_check_passes_on_the_best_device_here(capsys):
    gpu_check.main("cuda" if torch.cuda.is_available() else "cpu")
    assert json.loads(capsys.readouterr().out)["mapping"]["loss_ratio"] < 0.9


def test_it_fails_where_the_device_disagrees(monkeypatch):
    def spoilt(model, _):
        for weights in model.parameters():
            weights.data *= 1.2
        return model.eval()

    monkeypatch.setattr(gpu_check, "tuned", spoilt)
    with pytest.raises(SystemExit, match="failed"):
        gpu_check.main("cpu")
