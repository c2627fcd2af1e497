"""Pipelines and parallel experts on four simulated devices give the tokens of one device."""

from functools import partial

import pytest

from specjax import Engine, SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.models.loading.load import abstract_model
from specjax.models.loading.stages import split_layers
from tests.support import meshes, pipelines, updates
from tests.support.blocks import RandomBlock
from tests.support.checkpoints import write_checkpoint
from tests.support.counting import FOR_VLLM, counting_eagle, write_counter
from tests.support.eagles import TOKENS, RandomEagle, minicpm_eagle
from tests.support.families import in_ci, write_family
from tests.support.gemma4 import write_pair
from tests.support.meshes import BLOCK_RULE, TREE, check_like_one_device
from tests.support.mtps import write_mtp_model
from tests.support.parse import write_parse
from tests.support.qwen3_5 import write_qwen3_5

long = pytest.mark.long
soak = pytest.mark.soak
pytestmark = pytest.mark.slow
TWO_STAGES = {"pipeline_parallel": 2, "data_parallel": 1}
TWO_BY_TWO = {"pipeline_parallel": 2, "tensor_parallel": 2}


def test_a_tree_from_a_draft_model_in_two_replicas(four, tiny, tiny_draft):
    layout = {"pipeline_parallel": 2}
    assert check_like_one_device(four, tiny, layout, tiny_draft, tree=TREE, mixed=True) > 30


def test_each_stage_holds_only_its_layers_and_their_cache(four, tmp_path):
    model = write_checkpoint(tmp_path, num_hidden_layers=7)
    (whole,) = four(pipelines.holdings, model, data_parallel=1)
    stages = four(pipelines.holdings, model, pipeline_parallel=3)
    assert [each["devices"] for each in stages] == [[0], [1], [2]]
    assert [n for each in stages for n in each["layers"]] == list(range(7))
    assert [each["caches"] for each in stages] == [each["layers"] for each in stages]
    assert sum(each["bytes"] for each in stages) == whole["bytes"]


@long
def test_eagle3_with_a_tap_in_each_of_three_stages(four, deep, tmp_path):
    meant = {"taps": [0, 4, 8], "tokens": TOKENS}
    config = {"draft_vocab_size": len(TOKENS), "eagle_aux_hidden_state_layer_ids": meant["taps"]}
    eagle = RandomEagle(deep, 3, ["lm_head.weight"], meant=meant, **config).save(tmp_path)
    assert check_like_one_device(four, deep, {"pipeline_parallel": 3}, eagle, **BLOCK_RULE) > 0


@long
def test_minicpms_eagle_on_two_stages_of_two_shards(four, tmp_path):
    eagle = minicpm_eagle(tmp_path / "target")
    drafter = eagle.save(tmp_path / "eagle", "minicpm for vllm")
    assert check_like_one_device(four, eagle.target, TWO_BY_TWO, drafter, **BLOCK_RULE) > 0


@long
@pytest.mark.parametrize(
    ("write", "options"),
    [
        (partial(write_qwen3_5, sparse=True), {"mixed": True}),
        (write_pair, {}),
        pytest.param(partial(write_mtp_model, family="Glm4Moe"), {}, marks=soak),
    ],
    ids=["qwen3.5", "gemma4", "glm"],
)
def test_a_model_and_the_drafter_that_it_ships_with(four, tmp_path, write, options):
    model = write(tmp_path / "model")
    assert check_like_one_device(four, model, TWO_STAGES, "mtp", **BLOCK_RULE, **options) > 0


@long
@pytest.mark.parametrize("kind", ["dflash", pytest.param("dspark", marks=soak)])
def test_a_block_drafter(four, tiny, tmp_path, kind):
    drafter = RandomBlock(tiny, kind).save(tmp_path)
    assert check_like_one_device(four, tiny, TWO_STAGES, drafter, **BLOCK_RULE) > 0


@long
def test_a_drafters_open_options_are_measured_through_the_stages(four, tmp_path):
    target = write_counter(tmp_path / "counter")
    eagle = counting_eagle(target, normed_feedback=True).save(tmp_path / "eagle", **FOR_VLLM)
    found = four(pipelines.measured_reading, target, eagle, pipeline_parallel=3)
    assert found == pipelines.measured_reading(target, eagle)
    assert all("as measured" in summary for summary in found)


@long
def test_the_default_drafter_under_pressure(four, deep):
    expected = meshes.answers(deep, drafter=None)
    found = four(meshes.answers, deep, mixed=True, pipeline_parallel=4, cache_bytes=450_000)
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]


@long
def test_logprobs_and_traces_with_nothing_compiled_after_the_warm_up(four, tiny):
    options = {"drafter": "ngram", "num_speculative_tokens": 2}
    logprobs, trace, compiled = four(pipelines.details, tiny, **options, **TWO_STAGES)
    assert (logprobs, trace) == pipelines.details(tiny, **options)[:2]
    assert compiled == []


@long
def test_grammars(four, tiny):
    options = {"drafter": "ngram", "num_speculative_tokens": 3, **TWO_STAGES}
    assert four(meshes.constrained, tiny, **options) == meshes.constrained(tiny, drafter=None)


def test_weights_are_updated_and_offloaded(four, tiny, tmp_path):
    four(updates.check_on_a_mesh, tiny, tmp_path / "trained", "cpu", pipeline_parallel=2)


@long
@soak
def test_images(four, tmp_path):
    assert four(meshes.read_pages, write_parse(tmp_path), **TWO_STAGES) == meshes.read_pages(
        tmp_path
    )


@long
@pytest.mark.parametrize("name", in_ci())
def test_every_family(four, tmp_path, name):
    check_like_one_device(four, write_family(tmp_path, name), TWO_STAGES, tokens=24)


@long
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gpt-oss", {"tensor_parallel": 3}),
        ("deepseek-v3", TWO_BY_TWO),
        pytest.param("mixtral", {"tensor_parallel": 4}, marks=soak),
    ],
)
@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"platform": "reference", "quantize": "int4"}, marks=soak)],
    ids=str,
)
def test_parallel_experts(four, tmp_path, name, layout, options):
    layout = layout | {"expert_parallel": True}
    check_like_one_device(four, write_family(tmp_path, name), layout, tokens=24, **options)


def test_parallel_experts_are_updated(four, tmp_path):
    model = write_family(tmp_path / "model", "mixtral")
    layout = {"tensor_parallel": 4, "expert_parallel": True, "drafter": None}
    four(pipelines.update_one_expert, model, tmp_path / "trained", **layout)


@pytest.mark.parametrize("depth", range(2, 12))
def test_any_depth_is_split_evenly(tmp_path, depth):
    model, _ = abstract_model(
        Checkpoint(write_checkpoint(tmp_path, num_hidden_layers=depth)).config
    )
    for count in range(1, depth + 1):
        stages = split_layers(model, count)
        assert [layer for stage in stages for layer in stage] == list(range(depth))
        lengths = list(map(len, stages))
        assert len(lengths) == count
        assert min(lengths) > 0
        assert max(lengths) - min(lengths[:-1], default=depth) <= 1


def test_layers_that_share_a_cache_share_a_stage(tmp_path):
    model, _ = abstract_model(Checkpoint(write_pair(tmp_path / "model")).config)
    assert split_layers(model, 2) == [range(1), range(1, 5)]
    with pytest.raises(SpecjaxError, match="at most 2 stages"):
        split_layers(model, 3)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"pipeline_parallel": 3}, "2 layers make at most 2 stages"),
        ({"pipeline_parallel": 8}, "needs 8 devices, but JAX has 4"),
        ({"pipeline_parallel": 0}, "pipeline_parallel"),
        ({"expert_parallel": True}, "Give tensor_parallel too"),
        ({"expert_parallel": "yes", "tensor_parallel": 2}, "True or False"),
        ({"expert_parallel": True, "tensor_parallel": 2}, "has no routed experts"),
        ({"pipeline_parallel": 2, "platform": "neuron-sim"}, "Neuron has no pipeline_parallel"),
    ],
    ids=str,
)
def test_bad_layouts(four, tiny, options, reason):
    with pytest.raises(SpecjaxError, match=reason):
        four(Engine, tiny, **options)
