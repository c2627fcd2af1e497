"""What an engine chooses on a GPU when no option is set, for models of published shapes."""

import jax
import pytest

from specjax.core.arrays import size_in_bytes
from specjax.engine.runner.program_keys import Kind
from specjax.engine.scheduling.scratch import estimate_scratch
from specjax.jobs.compile import compilers
from specjax.jobs.compile.chips import CHIPS
from specjax.jobs.compile.job import CompileJob, scratch_bytes
from tests.support.shapes import EAGLE3_8B, LLAMA_8B, QWEN3_32B, write_config

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="The GPU kernels need JAX 0.11.2"
)
H100 = CHIPS["cuda"]


@pytest.fixture(autouse=True)
def without_hardware():
    with compilers.without_hardware():
        yield


def plan(tmp_path, config, **options):
    return CompileJob(write_config(tmp_path / "model", config), H100, options)


def sequences_of(job):
    return job.lowering.capacity.seats - 1


def cached_tokens(job):
    return (job.lowering.capacity.pages - 1) * job.lowering.capacity.page_size


def unplanned_bytes(job):
    """What is left beside the weights and the state."""
    return H100.memory - size_in_bytes((job.shard, job.lowering.state_shapes))


def estimate(job):
    return estimate_scratch(job.lowering.models, job.lowering.shapes, job.lowering.sizes)


@pytest.mark.parametrize("has_eagle3", [False, True])
def test_an_8b_engine_has_256_sequences_at_most_40_programs_and_a_full_card(tmp_path, has_eagle3):
    drafter = write_config(tmp_path / "drafter", EAGLE3_8B) if has_eagle3 else "auto"
    job = plan(tmp_path, LLAMA_8B, drafter=drafter)
    assert sequences_of(job) == 256
    assert len(list(job.programs.keys)) <= 40
    assert job.lowering.shapes.for_batch(1)[-1].size == (32 if has_eagle3 else 8)
    assert estimate(job) < unplanned_bytes(job)
    # Past 80% of the card's 85 GB, XLA would log an error for each program.
    assert 66e9 < H100.memory - unplanned_bytes(job) < 67.4e9


def test_qwen3_32b_fits_with_fewer_sequences(tmp_path):
    job = plan(tmp_path, QWEN3_32B)
    assert size_in_bytes(job.shard) == pytest.approx(65.5e9, rel=1e-3)
    assert 32 < sequences_of(job) < 256
    assert cached_tokens(job) > 25_000
    assert estimate(job) < unplanned_bytes(job)


def test_a_small_model_leaves_room_for_another_unless_it_is_asked_to_take_it(tmp_path):
    small = LLAMA_8B | {"num_hidden_layers": 4, "max_position_embeddings": 8192}
    assert unplanned_bytes(plan(tmp_path, small)) > 0.8 * H100.memory
    assert cached_tokens(plan(tmp_path, small, max_num_seqs=256)) >= 256 * 8192


def test_xlas_attention_keeps_a_small_batch_since_it_gathers_each_context(tmp_path):
    job = plan(tmp_path, LLAMA_8B | {"num_hidden_layers": 1}, attention="xla")
    assert sequences_of(job) == 32


@pytest.mark.long
def test_the_reserve_covers_the_programs_that_need_most(tmp_path):
    if not compilers.targets(H100.platform, H100.model, 1):
        pytest.skip("There is no compiler for cuda")
    job = plan(tmp_path, QWEN3_32B | {"num_hidden_layers": 1}, max_num_seqs=128)
    last_of_kind = {key.kind: key for key in job.programs.keys}
    needs = {
        kind: scratch_bytes(job.lowering.lower(last_of_kind[kind]).compile(), kind)
        for kind in (Kind.LOGPROBS, Kind.PROMPT_LOGPROBS)
    }
    assert estimate(job) / 2 < max(needs.values()) < estimate(job)
