"""What the accelerators' own compilers make of a round. Each case needs its compiler installed."""

import dataclasses
import functools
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
from specjax.jobs.compile.job import CompileJob, scratch_bytes
from specjax.jobs.compile.launches import count_launches
from tests.support.engines import (
    lower_round,
)
from tests.support.shapes import EAGLE3_8B, LLAMA_8B, write_config

pytestmark = pytest.mark.long
# Neuron's compiler is a separate program that reports no memory to JAX; tests/neuron covers it.
# Of the GPUs, which share one compiler, the H100 stands for all.
PLATFORMS = ["cuda", *(name for name, chip in CHIPS.items() if chip.platform == "tpu")]
O_PROJ_BYTES = 4096 * 4096 * 2  # the smallest matrix


@pytest.fixture(autouse=True)
def without_hardware():
    with compilers.without_hardware():
        yield


def need_compiler(platform):
    chip = CHIPS[platform]
    if not compilers.targets(chip.platform, chip.model, 1) or jax.__version_info__ < (0, 11, 2):
        pytest.skip(f"There is no compiler for {platform}")


@pytest.fixture(scope="module")
def compiled_round(tmp_path_factory):
    """Compiles each round once for the module. Sampling options are data, so one serves all."""

    @functools.cache
    def compile_round(platform, layers, drafter=None, **options):
        need_compiler(platform)
        folder = tmp_path_factory.mktemp("round")
        model = write_config(folder / "model", LLAMA_8B | {"num_hidden_layers": layers})
        if drafter == "eagle3":
            taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
            drafter = write_config(folder / "drafter", EAGLE3_8B | taps)
        options |= {"attention": "pallas", "drafter": drafter}
        plan = CompileJob(model, CHIPS[platform], options)
        return plan, lower_round(plan.lowering, 1, 2048).compile()

    return compile_round


def h100_launches(compiled_round, layers, **options):
    """Checks that the round never waits for the host, and that it copies no weight."""
    _, program = compiled_round("cuda", layers, **options, max_num_seqs=1)
    launches = count_launches(program)
    assert (launches.conditionals, launches.whiles) == (0, 0)
    assert launches.by_name["sample"] == 1
    assert program.memory_analysis().temp_size_in_bytes < O_PROJ_BYTES
    by_xla = [launch.bytes_read for launch in launches.launches if launch.kind != "kernel"]
    assert max(by_xla) < O_PROJ_BYTES / 8
    return launches


def test_the_launches_of_a_llama_layer_and_of_eagle3(compiled_round):
    one_layer, plain = (h100_launches(compiled_round, layers) for layers in (1, 2))
    assert 4 <= len(plain) - len(one_layer) <= 8
    eagle3 = h100_launches(compiled_round, 2, drafter="eagle3", tree="dynamic:31")
    assert eagle3.by_name["draft"] == 6
    assert len(eagle3) - len(plain) <= 160


def test_the_default_drafter_never_waits_for_the_host(compiled_round):
    launches = h100_launches(compiled_round, 1, drafter="auto", tree="dynamic:3")
    assert launches.by_name["pick"] == 1


@pytest.mark.parametrize(
    ("platform", "chips", "layers"), [("tpu-v5e", 4, 32), ("tpu-v6e", 1, 32), ("cuda", 2, 3)]
)
def test_a_round_with_eagle3_copies_no_cache_or_weight(compiled_round, platform, chips, layers):
    options = {"drafter": "eagle3", "tree": "dynamic:7:2", "tensor_parallel": chips}
    plan, program = compiled_round(platform, layers, **options)
    kv_cache = size_in_bytes(plan.lowering.state_shapes.kv_cache[0])
    assert program.memory_analysis().alias_size_in_bytes > layers * kv_cache > 10**9
    assert program.memory_analysis().temp_size_in_bytes < O_PROJ_BYTES / chips
    assert scratch_bytes(program, Kind.ROUND) < kv_cache


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_large_cache_costs_no_scratch_memory_and_no_repeated_work(compiled_round, platform):
    small, large = (compiled_round(platform, 2, max_num_seqs=count)[1] for count in (1, 64))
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
