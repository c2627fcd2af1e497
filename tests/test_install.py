"""Installing with a compiler is how the tests themselves get their kernels."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.checkpoints import RECITED

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent


def python(code, folder, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, check=True
    )


@pytest.fixture
def source(tmp_path):
    for package in ("specjax", "neuron", "pallas_kernels"):
        shutil.copytree(ROOT / package, tmp_path / package)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def test_the_source_distribution_holds_the_kernels(source):
    python("from setuptools import build_meta; build_meta.build_sdist('.')", source)
    with tarfile.open(next(source.glob("*.tar.gz"))) as archive:
        held = {Path(name).name for name in archive.getnames()}
    assert {file.name for file in ROOT.glob("specjax/ops/cpu/native/*")} <= held


def test_without_a_compiler_there_is_one_warning_and_the_same_answer(source, reciter):
    build = "from setuptools import build_meta; build_meta.build_wheel('.')"
    python(build, source, CC="no-such-compiler", CXX="no-such-compiler")
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        assert not [name for name in wheel.namelist() if name.startswith("_specjax_cpu")]
        assert {"specjax/data/prompts.jsonl", "pallas_kernels/tpu/attention.py"} <= set(
            wheel.namelist()
        )
        assert "specjax_neuron/plugin.py" in wheel.namelist()
        wheel.extractall(source / "installed")

    # The kernels of the installation under test must not be found instead.
    run = (
        "import sys; sys.modules['_specjax_cpu'] = None; import specjax.__main__ as m; m.program()"
    )
    done = python(
        run,
        source / "installed",
        "generate",
        "Hi",
        "--model",
        reciter,
        "--drafter",
        "none",
        PYTHONUTF8="1",
    )
    assert done.stdout.decode() == RECITED + "012\n"
    assert done.stderr.count(b"warning") == done.stderr.count(b"XLA is used, which is slower") == 1
    assert done.stderr.endswith(b"XLA on cpu\n")
