"""The share of a GPU's memory that JAX is asked for."""

import os
import subprocess
import sys

import jax
import pytest

from specjax.ops.platforms.gpu_memory import start_jax_with_gpu_share

# JAX calls this when it would call CUDA's plugin, which reads the options in the same way.
PLUGIN = """
from jaxlib import xla_client

def initialize():
    print("share", xla_client.generate_pjrt_gpu_plugin_options().get("memory_fraction"))
"""
PROGRAM = """
import os, sys
sys.modules["torch"] = None
import specjax.cli.main
print("imported")
specjax.Engine(sys.argv[1])
print("left", os.environ.get("XLA_CLIENT_MEM_FRACTION"))
"""


@pytest.mark.slow
def test_an_engine_asks_for_nine_tenths_and_an_import_for_nothing(tiny, tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/spy.py").write_text(PLUGIN)
    environment = {name: value for name, value in os.environ.items() if "_CLIENT_" not in name}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, tiny],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.splitlines() == ["imported", "share 0.9", "left None"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("XLA_CLIENT_MEM_FRACTION", "0.5"),
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5"),
        ("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
        ("XLA_PYTHON_CLIENT_ALLOCATOR", "platform"),
    ],
)
def test_a_users_own_setting_is_left_alone(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    before = dict(os.environ)
    seen = []
    monkeypatch.setattr(jax, "devices", lambda: seen.append(dict(os.environ)))
    start_jax_with_gpu_share.__wrapped__()
    assert all(environment == before for environment in [*seen, dict(os.environ)])
