from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from infra.errors import InputError
from models.physics.echoes import main_echoes, varying_decays
from models.physics.protocol import Protocol
from tasks.protocols.loading import load_protocol

EXAMPLE = Path(__file__).parents[2] / "examples/my-protocol.yaml"


@pytest.mark.parametrize(
    ("name", "times", "maps"),
    [
        ("se-moled", [22, 52, 82, 111], ("t2",)),
        ("gre-moled", [10, 31, 52, 75], ("t2star",)),
        ("gre-moled-sage", [9, 28, 45, 64], ("t2star",)),
        ("mqmoled", [18, 38, 59, 79, 91, 91, 91, 91], ("t2", "t2star")),
    ],
)
def test_built_in_protocols_have_their_published_echoes(name, times, maps):
    protocol = load_protocol(name)
    echoes = main_echoes(protocol)
    assert [echo.echo_time * 1e3 for echo in echoes] == pytest.approx(times, abs=0.7)
    assert np.round([echo.position for echo in echoes[:4]]).tolist() == [[-16, -48], [6, -16], [-5, 16], [17, 47]]
    assert varying_decays(protocol) == maps and Protocol.from_json(asdict(protocol)) == protocol


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("centre_ms: 89", "centre_ms: 80", "overlaps"),
        ("time_ms: 14.5", "time_ms: 0", "overlaps"),
        ("line_ms: 0.465", "line_ms: 0.465, readout_ms: 0.6", "overlaps"),
        ("flip_deg: 30", "flip: 30", "did you mean 'flip_deg'"),
        ("fov_mm: 220", "fov_mm: 0.22", "fov_mm"),
        (
            "pulses:\n",
            "pulses:\n" + "".join(f"  - {{time_ms: {t}, flip_deg: 9, echo: [0, 0]}}\n" for t in range(-9, 0)),
            "too many",
        ),
    ],
    ids=lambda value: value[:16],
)
def test_a_yaml_protocol_outside_the_model_is_refused(tmp_path, old, new, cause):
    (tmp_path / "p.yaml").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match=rf"p\.yaml: .*{cause}"):
        load_protocol(str(tmp_path / "p.yaml"))
