"""The H100's compiler on the largest models. CI compiles a few layers of each, at full width."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjax.core.arrays import size_in_bytes
from specjax.core.parallel.pipeline import exchange_program
from specjax.core.parallel.tensor_parallel import DATA, MODEL, STAGE
from specjax.engine.runner.program_keys import Kind, Phase, ProgramKey
from specjax.jobs.compile import compilers, hlo
from specjax.jobs.compile.chips import CHIPS
from specjax.jobs.compile.exchanges import find_sent
from specjax.jobs.compile.job import CompileJob
from specjax.ops.platforms.select import GPU_OPTIONS_ACROSS_HOSTS
from tests.support.shapes import DEEPSEEK_V3, EAGLE3_8B, LLAMA_405B, write_config

pytestmark = pytest.mark.long
H100 = CHIPS["cuda"]
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-", "reduce-scatter")


@pytest.fixture(autouse=True)
def with_the_compiler():
    with compilers.without_hardware():
        if not compilers.targets("gpu", "h100", 1) or jax.__version_info__ < (0, 11, 2):
            pytest.skip("There is no compiler for cuda")
        yield


def lower_a_round(job):
    shape = job.lowering.shapes.shapes[-1]
    key = ProgramKey(Kind.ROUND, job.lowering.sizes.contexts.sizes[-1], 1, shape)
    return {each: job.lowering.lower(each) for each in job.programs.keys.for_pass(key)}


def exchanges_of(compiled):
    computations = hlo.parse(compiled.as_text()).computations.values()
    instructions = (each for computation in computations for each in computation.values())
    return [each for each in instructions if each.opcode.startswith(COLLECTIVES)]


def check_no_weight_moves(lowered, smallest_matrix_bytes):
    options = (*lowered.platform.compiler_options, *GPU_OPTIONS_ACROSS_HOSTS)
    compiled = lowered.program.compile(dict(options))
    assert max((each.size for each in exchanges_of(compiled)), default=0) < smallest_matrix_bytes
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("depth", [3, pytest.param(126, marks=pytest.mark.soak)])
def test_llama_405b_in_fp8_on_two_stages_of_eight(tmp_path, depth):
    width = LLAMA_405B["hidden_size"]
    model = write_config(tmp_path / "model", LLAMA_405B | {"num_hidden_layers": depth})
    sizes = {name: LLAMA_405B[name] for name in ("hidden_size", "num_attention_heads")}
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, depth - 1]}
    drafter = write_config(tmp_path / "drafter", EAGLE3_8B | sizes | taps)
    options = {"tensor_parallel": 8, "pipeline_parallel": 2, "quantize": "fp8", "drafter": drafter}
    options |= {"num_speculative_tokens": 1, "max_num_seqs": 2, "max_model_len": 2000}
    job = CompileJob(model, H100, options)
    assert max(map(size_in_bytes, job.shards)) < (depth * 3.2e9 / 2 + 14e9) / 8

    programs = lower_a_round(job)
    o_proj_bytes = width * width // 8
    for lowered in programs.values():
        assert check_no_weight_moves(lowered, o_proj_bytes) < o_proj_bytes

    sent = {key.phase: find_sent(lowered.results) for key, lowered in programs.items()}
    two_tokens = 2 * width * 2
    assert sent[Phase.EMBED].activation_bytes == two_tokens
    assert sent[Phase.EMBED].index_bytes < 300
    assert sent[Phase.LAYERS] == (3 * two_tokens, 2, 0)  # the stream, and the first two taps

    devices = np.array(compilers.targets("gpu", "h100", 16)).reshape(2, 1, 8)
    pair = Mesh(devices, (STAGE, DATA, MODEL))
    sharding = NamedSharding(pair, PartitionSpec(pair.axis_names))
    shares = jax.ShapeDtypeStruct((2 * 3 * 2 * width,), "bfloat16", sharding=sharding)
    exchanges = exchanges_of(exchange_program(pair).lower([shares]).compile())
    assert {each.opcode.removesuffix("-start").removesuffix("-done") for each in exchanges} == {
        "collective-permute"
    }


@pytest.mark.parametrize(
    ("depth", "layout"),
    [
        (2, {"tensor_parallel": 16}),
        pytest.param(61, {"tensor_parallel": 16}, marks=pytest.mark.soak),
        pytest.param(61, {"tensor_parallel": 8, "pipeline_parallel": 2}, marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_deepseek_v3_with_parallel_experts(tmp_path, depth, layout):
    changes = {"num_hidden_layers": depth, "first_k_dense_replace": min(depth - 1, 3)}
    options = {"expert_parallel": True, "drafter": None, "max_num_seqs": 1, **layout}
    if depth == 61:
        options |= {"drafter": "mtp", "num_speculative_tokens": 1}
    job = CompileJob(write_config(tmp_path, DEEPSEEK_V3 | changes), H100, options)
    stack = job.shard.target.layers[-1].mlp.stack
    assert stack.gate_up.shape == (256 // layout["tensor_parallel"], 2 * 2048, 7168)
    assert not job.shard.target.kernels.lost

    for lowered in lower_a_round(job).values():
        scratch = check_no_weight_moves(lowered, smallest_matrix_bytes=512 * 7168)
        assert scratch < 3 * 2048 * 7168  # one expert
