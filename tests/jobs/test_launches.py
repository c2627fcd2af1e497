"""Counting a compiled program's launches. The CPU's compiler writes the same text as a GPU's."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from specjax.jobs.compile.launches import Launch, count_launches

TABLE = jax.ShapeDtypeStruct((1000, 64), jnp.float32)
ROW = jax.ShapeDtypeStruct((64,), jnp.float32)
INDEX = jax.ShapeDtypeStruct((), jnp.int32)

GPU_PROGRAM = r"""
HloModule jit_round, is_scheduled=true

%command_buffer (a: bf16[8,64]) -> bf16[8,64] {
  %a = bf16[8,64]{1,0} parameter(0)
  ROOT %copy.3 = bf16[8,64]{1,0} copy(%a)
}

ENTRY %main.7 (x: bf16[8,64], experts: s8[16,64,64], cache: bf16[100,64]) -> bf16[8,64] {
  %x = bf16[8,64]{1,0} parameter(0), metadata={op_name="x"}
  %experts = s8[16,64,64]{2,1,0} parameter(1)
  %cache = bf16[100,64]{1,0} parameter(2)
  %room = f32[8]{0} custom-call(), custom_call_target="AllocateBuffer"
  %k.1 = bf16[8,64]{1,0} custom-call(%x, %experts), custom_call_target="mosaic_gpu_v2", metadata={op_name="jit(round)/linear/mpmd_map"}, backend_config={cost_estimate_json = "{\22flops\22: 1, \22bytes_accessed\22: 5120}"}
  %k.2 = (bf16[100,64]{1,0}, pred[8]{0}) custom-call(%k.1, %cache), custom_call_target="mosaic_gpu_v2", output_to_operand_aliasing={{0}: (1, {})}, metadata={op_name="jit(round)/write/mpmd_map"}
  %written = bf16[100,64]{1,0} get-tuple-element(%k.2), index=0
  %k.3 = bf16[8,64]{1,0} custom-call(%k.1, %written), custom_call_target="mosaic_gpu_v2", metadata={op_name="jit(round)/attend_trees/mpmd_map"}
  %flat = bf16[512]{0} bitcast(%k.3)
  %gemm = bf16[8,8]{1,0} custom-call(%k.3, %x), custom_call_target="__cublas$gemm"
  %all-reduce-start.1 = bf16[8,64]{1,0} all-reduce-start(%k.3), to_apply=%add
  %all-reduce-done.1 = bf16[8,64]{1,0} all-reduce-done(%all-reduce-start.1)
  ROOT %call = bf16[8,64]{1,0} call(%all-reduce-done.1), to_apply=%command_buffer
}
"""  # noqa: E501


def launches_of(function, *arguments, **options):
    return count_launches(jax.jit(function, **options).lower(*arguments).compile())


def test_only_what_the_device_runs_is_a_launch():
    found = count_launches(SimpleNamespace(as_text=lambda: GPU_PROGRAM))
    assert found.launches == (
        Launch("linear", "kernel", 5120),
        Launch("write", "kernel", 1024),
        Launch("attend_trees", "kernel", 0),
        Launch("__cublas$gemm", "library", 2048),
        Launch("all-reduce-start", "other", 1024),
        Launch("copy", "copy", 1024),
    )


def test_branches_and_loops_are_counted_inside_one_another():
    def looped(table, count):
        return jax.lax.fori_loop(0, count, lambda _, table: jnp.cos(table), table)

    def branched(table, count):
        return jax.lax.cond(count > 0, looped, lambda table, _: jnp.sin(table), table, count)

    found = launches_of(branched, TABLE, INDEX)
    assert (found.conditionals, found.whiles) == (1, 1)
    assert sum("sin" in name or "cos" in name for name in found.by_name.elements()) == 2


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda table, row, index: table * row, 1001 * 256),
        (lambda table, row, index: jnp.sin(table)[index] + row, 2 * 256 + 4),
        (lambda table, row, index: jax.lax.dynamic_update_index_in_dim(table, row, index, 0), 260),
    ],
    ids=["whole", "one row", "in place"],
)
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_a_fusion_reads_only_the_part_that_it_needs(function, expected):
    found = launches_of(function, TABLE, ROW, INDEX, donate_argnums=0)
    assert len(found) == 1
    assert found.bytes_read == expected
