"""The TPU's kernels pass JAX's lowering, which checks their blocks but compiles nothing."""

import re

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

import specjax
from pallas_kernels.tpu import memory
from specjax.core.quantized import INT8
from specjax.jobs.compile import compilers
from specjax.ops.pallas.tpu import TpuKernels
from specjax.ops.pallas.trials import Trials
from tests.support.kernel_steps import attention_step, experts_step, latent_step
from tests.support.shapes import ONE_LAYER_OF_EXPERTS, write_config

pytestmark = pytest.mark.long
STEPS = {
    "heads of 64": (attention_step, 64, 1, None, "bfloat16"),
    "prefill": (attention_step, 128, 512, None, "bfloat16"),
    "a tree in float32": (attention_step, 256, 9, 100, "float32"),
    "heads of 448": (attention_step, 448, 33, 100, "bfloat16"),
    "latent attention": (latent_step, 16, 9),
    "one token's experts": (experts_step, 1, 256, 2048, 512, "bfloat16", None),
    "large experts in int8": (experts_step, 512, 8, 4096, 14336, "bfloat16", INT8),
    "experts of odd sizes": (experts_step, 40, 8, 2880, 360, "float32", None),
}


def on_chip(kind):
    device = AbstractDevice(kind, 1, "tpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def kernel_calls(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation.params
        elif "jaxpr" in equation.params:
            yield from kernel_calls(equation.params["jaxpr"])


def buffer_bytes(call):
    """From the kernel's own arguments, where each block is double-buffered."""
    mapping = call["grid_mapping"]
    refs = [variable.aval for variable in call["jaxpr"].invars]
    blocks = [ref for ref in refs[mapping.slice_block_ops] if ref.memory_space != pl.ANY]
    scratch = [ref for ref in refs[mapping.slice_scratch_ops] if ref.memory_space == pltpu.VMEM]
    return sum(ref.size * ref.dtype.itemsize for ref in (*blocks, *blocks, *scratch))


@pytest.mark.parametrize("name", STEPS)
def test_a_step_lowers_with_a_limit_that_covers_its_buffers(name, monkeypatch):
    monkeypatch.setattr(memory, "_HEADROOM", 0)
    make_step, *sizes = STEPS[name]
    step, arrays = make_step(TpuKernels(Trials(None, required=True)), *sizes)
    with on_chip("TPU7x"):
        traced = jax.jit(step).trace(*arrays)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    calls = list(kernel_calls(traced.jaxpr))
    assert text.count("@tpu_custom_call") == len(calls) == (2 if make_step is experts_step else 3)
    for call in calls:
        assert 0 < buffer_bytes(call) <= call["compiler_params"].vmem_limit_bytes <= 64 * 2**20
    if make_step is attention_step:
        assert "scatter" not in text
        assert text.count("output_operand_alias<") == 2  # the write and the commit are in place


def test_a_kernel_that_would_overflow_a_chips_memory_gives_way(caplog):
    def kernels_on(kind):
        kernels = TpuKernels(Trials(None, required=False))
        step, arrays = experts_step(kernels, 512, 8, 6144, 32768, "bfloat16", None)
        with on_chip(kind):
            return len(list(kernel_calls(jax.jit(step).trace(*arrays).jaxpr)))

    assert kernels_on("TPU v6 lite") == 2
    assert kernels_on("TPU v4") == 0
    (message,) = caplog.messages
    assert re.search(r"XLA's experts .* needs \d+ MiB of VMEM, and this TPU has 16\.", message)


def test_buffers_are_counted_in_whole_tiles():
    assert memory.size_of((3, 20, 1), np.float32) == 3 * 24 * 128 * 4
    assert memory.size_of((20, 129), "bfloat16") == 32 * 256 * 2


def test_every_program_of_sharded_experts_with_heads_of_64_lowers(tmp_path, monkeypatch):
    monkeypatch.setattr(compilers, "targets", lambda *_: [])
    config = ONE_LAYER_OF_EXPERTS | {
        "num_hidden_layers": 2,
        "head_dim": 64,
        "num_key_value_heads": 2,
    }
    specjax.compile(
        write_config(tmp_path / "model", config),
        platform="tpu-v5e",
        attention="pallas",
        drafter=None,
        quantize="int8",
        tensor_parallel=2,
        max_model_len=100,
        max_num_seqs=1,
        dump=tmp_path / "dump",
    )
    passes = [*(tmp_path / "dump").glob("*-round-*"), *(tmp_path / "dump").glob("*-prefill-*")]
    assert len(passes) > 1
    for file in passes:
        kernels = set(re.findall(r'kernel_name = "(\w+)"', file.read_text()))
        assert kernels >= {"attend", "cache_write", "grouped_product"}
