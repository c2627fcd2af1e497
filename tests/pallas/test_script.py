import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_accelerator.py"


@pytest.mark.long
@pytest.mark.slow
def test_the_hardware_script_rehearses():
    command = sys.executable, SCRIPT, "--interpret", "tpu", "--peak", "1"
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| right |" in done.stdout
    assert re.findall(r"\| (Pallas|XLA, \w+) \| \d", done.stdout) == [
        "Pallas",
        "XLA, paged",
        "XLA, dense",
    ]
    assert re.findall(r"^\| (\d) \| \d+\.\d\d \|", done.stdout, re.MULTILINE) == ["1", "4"]
