import json
import subprocess
import sys
from pathlib import Path

import pytest

from specjax.checkpoints.hf_config import HFConfig
from specjax.drafters.registry import KINDS
from specjax.models.loading.load import abstract_model
from specjax.models.registry import BUILT_IN

SCRIPTS = Path(__file__).parents[2] / "scripts"


def run_script(*arguments):
    command = sys.executable, SCRIPTS / "check_accelerator.py", *arguments
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.long
@pytest.mark.slow
def test_the_hardware_script_rehearses_and_keeps_earlier_figures(tmp_path):
    output = tmp_path / "figures.json"
    output.write_text(json.dumps({"machine": None, "parts": {"job": "earlier"}}))
    done = run_script("kernels", "--interpret", "tpu", "--peak", "1", "--output", output)
    assert done.returncode == 0, done.stdout + done.stderr
    parts = json.loads(output.read_text())["parts"]
    assert parts["job"] == "earlier"
    assert parts["kernels"]["status"] == "done"
    figures = parts["kernels"]["figures"]
    assert figures["Trial of heads of 64, with sinks"] == {"specjax": "right"}
    timed = [times for name, times in figures.items() if name.endswith("µs")]
    assert len(timed) == 6
    assert all(times["specjax"] > 0 < times["XLA's path"] for times in timed)


def test_it_refuses_an_unknown_part_and_a_file_of_something_else(tmp_path):
    assert "There is no part 'decoding'" in run_script("decoding").stderr
    (tmp_path / "notes").write_text("[1]")
    assert "cannot hold the figures" in run_script("--output", tmp_path / "notes").stderr
    assert (tmp_path / "notes").read_text() == "[1]"


def test_it_has_a_model_of_each_family_and_a_drafter_of_each_kind(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from accelerator import shapes

    for family in BUILT_IN:
        model, _ = abstract_model(HFConfig(shapes.small_model(family.stem), "a config"))
        assert model.depth == 2
    assert {pair.drafter for pair in shapes.PAIRS} >= {kind.name for kind in KINDS} - {"custom"}
