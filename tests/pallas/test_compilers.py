"""What the accelerators' own compilers make of a round. Each case needs its compiler installed."""

import dataclasses
import re
import subprocess
import sys

import jax
import pytest

import specjax
from specjax.core.arrays import size_in_bytes
from specjax.engine.runner.program_keys import Kind
from specjax.jobs.compile import compilers
from specjax.jobs.compile.chips import CHIPS
from specjax.jobs.compile.run import CompileJob, scratch_bytes
from tests.support.engines import (
    lower_round,
)
from tests.support.shapes import EAGLE3_8B, LLAMA_8B, write_config

pytestmark = pytest.mark.long
# Neuron's compiler is a separate program that reports no memory to JAX; tests/neuron covers it.
PLATFORMS = [name for name, chip in CHIPS.items() if chip.platform != "neuron"]


@pytest.fixture(autouse=True)
def without_hardware():
    with compilers.without_hardware():
        yield


def need_compiler(platform):
    chip = CHIPS[platform]
    if not compilers.targets(chip.platform, chip.model, 1) or jax.__version_info__ < (0, 11, 2):
        pytest.skip(f"There is no compiler for {platform}")


def compiled_round(tmp_path, platform, layers, **options):
    need_compiler(platform)
    model = write_config(tmp_path / "model", LLAMA_8B | {"num_hidden_layers": layers})
    plan = CompileJob(model, CHIPS[platform], {"attention": "pallas", **options})
    return plan, lower_round(plan.lowering, 1, 2048).compile()


@pytest.mark.parametrize(
    ("platform", "chips", "layers"), [("tpu-v5e", 4, 32), ("tpu-v6e", 1, 32), ("cuda", 2, 3)]
)
def test_a_round_with_eagle3_copies_no_cache_or_weight(tmp_path, platform, chips, layers):
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    drafter = write_config(tmp_path / "drafter", EAGLE3_8B | taps)
    options = {"drafter": drafter, "tree": "dynamic:7:2", "tensor_parallel": chips}
    plan, program = compiled_round(tmp_path, platform, layers, **options)
    kv_cache = size_in_bytes(plan.lowering.state_shapes.kv_cache[0])
    assert program.memory_analysis().alias_size_in_bytes > layers * kv_cache > 10**9
    assert program.memory_analysis().temp_size_in_bytes < 4096 * 4096 * 2 / chips  # one o_proj
    assert scratch_bytes(program, Kind.ROUND) < kv_cache


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_large_cache_costs_no_scratch_memory_and_no_repeated_work(tmp_path, platform):
    small, large = (
        compiled_round(tmp_path, platform, 2, drafter=None, max_num_seqs=count)[1]
        for count in (1, 64)
    )
    memory = small.memory_analysis(), large.memory_analysis()
    assert memory[1].alias_size_in_bytes > 5 * memory[0].alias_size_in_bytes
    assert memory[1].temp_size_in_bytes == memory[0].temp_size_in_bytes
    assert not re.search(r"\.remat\d* =", large.as_text())


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_report_counts_scratch_memory(tmp_path, platform):
    need_compiler(platform)
    model = write_config(tmp_path, LLAMA_8B | {"num_hidden_layers": 1})
    report = specjax.compile(
        model, platform=platform, drafter=None, max_model_len=99, max_num_seqs=1
    )
    assert report.compiled
    assert report.fits
    assert report.scratch_bytes > 4 * LLAMA_8B["vocab_size"]  # a row of logits
    assert not dataclasses.replace(report, memory_bytes=report.total_bytes - 1).fits


@pytest.mark.slow
def test_cudas_compiler_is_found_with_no_setting(monkeypatch):
    need_compiler("cuda")
    for name in ("JAX_PLATFORMS", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"):
        monkeypatch.delenv(name)
    code = (
        "from specjax.jobs.compile.compilers import *\n"
        "with without_hardware(): assert targets('gpu', 'h100', 1)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
