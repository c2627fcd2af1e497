"""What specjax needs of its process, and what it leaves unchanged there."""

import csv
import errno
import fcntl
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from specjax import SpecjaxError
from specjax.cli.main import build_parser
from specjax.data.files import read_rows
from specjax.engine.runner import compile_cache
from specjax.utils.files import lock

# Python's own modules and our dependencies know Windows by its name, so they are imported first.
AS_ON_WINDOWS = """
import os, sys
sys.modules["torch"] = sys.modules["PIL"] = None
import filelock, flax.nnx, jax, psutil, tqdm, concurrent.futures.thread
from transformers import AutoTokenizer
del os.register_at_fork
sys.modules["fcntl"] = sys.modules["resource"] = None
import specjax
specjax.Engine(sys.argv[1])
"""

COMMAND = """
import sys
from specjax.__main__ import program
program()
assert "transformers" in sys.modules
assert "torch" not in sys.modules
import torch
assert torch.is_the_test_double
"""


@pytest.mark.slow
def test_an_engine_needs_neither_unix_nor_pillow(tiny):
    subprocess.run([sys.executable, "-c", AS_ON_WINDOWS, tiny], check=True)


@pytest.mark.slow
def test_the_command_does_not_import_pytorch_but_a_drafter_can(tiny, tmp_path):
    (tmp_path / "torch.py").write_text("is_the_test_double = True")
    (tmp_path / "torch-9.0.dist-info").mkdir()
    (tmp_path / "torch-9.0.dist-info/METADATA").write_text("Name: torch\nVersion: 9.0\n")
    # The prompt is too long, so that the command ends before it compiles anything.
    arguments = ["generate", "x" * 500, "--model", tiny]
    subprocess.run([sys.executable, "-c", COMMAND, *arguments], cwd=tmp_path, check=True)


def test_a_lock_is_an_flock_on_the_file_itself(tmp_path):
    with (tmp_path / "out").open("a") as theirs, (tmp_path / "out").open("a") as ours:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        with pytest.raises(SpecjaxError, match="Another run"):
            lock(ours, tmp_path)
        theirs.close()
        lock(ours, tmp_path)
    assert os.listdir(tmp_path) == ["out"]


def test_a_file_system_without_locks_is_written_anyway(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with (tmp_path / "out").open("a") as file:
        lock(file, tmp_path)


def test_a_long_cell_leaves_the_limit_of_the_csv_module_alone():
    limit = csv.field_size_limit()
    prompt = "x" * (limit + 1)
    for row in read_rows(io.StringIO(f"prompt\n{prompt}\n"), "a.csv", "csv"):
        assert row.value == {"prompt": prompt}
        assert csv.field_size_limit() == limit


def test_only_what_compiles_inside_the_block_is_cached(tmp_path, monkeypatch):
    def inside(x):
        return x + 1

    def outside(x):
        return x + 2

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compile_cache, "_OUR_MIN_SECONDS", 0)
    defaults = {compile_cache._FOLDER: None, compile_cache._MIN_SECONDS: 1.0}
    usual = compile_cache._swap_settings(defaults)
    try:
        with compile_cache.compile_cache(), ThreadPoolExecutor(1) as pool:
            with compile_cache.compile_cache():
                lowered = jax.jit(inside).lower(1)
            pool.submit(lowered.compile).result()
        jax.jit(outside)(1)
        assert {name: jax.config.values[name] for name in defaults} == defaults
    finally:
        compile_cache._swap_settings(usual)
    assert {file.name.partition("-")[0] for file in tmp_path.glob("*/xla/jit*")} == {"jit_inside"}


@pytest.mark.parametrize("flag", ["--num-speculative-tokens", "--seed"])
def test_a_misspelt_flag_gets_a_suggestion(flag, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["generate", "Hi", "--model", "m", f"{flag}s"])
    assert f"Did you mean {flag}?" in capsys.readouterr().err
