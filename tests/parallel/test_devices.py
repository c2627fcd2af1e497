"""Four simulated devices give the tokens of one. They need a process of their own."""

from functools import partial

import pytest

from specjax import Draft, DynamicTree, Engine, SpecjaxError
from tests.support import meshes, updates
from tests.support.blocks import CONVOLVED, RandomBlock
from tests.support.checkpoints import MINICPM, write_checkpoint
from tests.support.eagles import TOKENS, RandomEagle
from tests.support.families import in_ci, write_family
from tests.support.gemma4 import write_pair
from tests.support.meshes import BLOCK_RULE, TREE, check_like_one_device
from tests.support.mtps import write_mtp_model
from tests.support.parse import write_parse
from tests.support.quantized import GPTQ, SIZES, as_gptq, quantize_folder
from tests.support.qwen3_5 import write_qwen3_5

long = pytest.mark.long
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("width", "own_degree", "platform"),
    [
        (2, None, "cpu"),  # in two replicas
        pytest.param(1, None, "cpu", marks=long),
        pytest.param(3, 1, "cpu", marks=long),
        pytest.param(4, 2, "reference", marks=long),  # with two key heads
    ],
)
def test_a_tree_from_a_draft_model(four, tiny, tiny_draft, width, own_degree, platform):
    drafter, layout = Draft(tiny_draft, tensor_parallel=own_degree), {"tensor_parallel": width}
    # Mixed steps compile slowly, so of the cases with text alone, only these have them.
    options = {"tree": TREE, "platform": platform, "mixed": platform == "cpu"}
    assert check_like_one_device(four, tiny, layout, drafter, **options) > 30


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=long)])
def test_weights_are_updated_and_offloaded(four, tiny, tmp_path, platform):
    four(updates.check_on_a_mesh, tiny, tmp_path / "trained", platform)


@long
def test_grammars_on_two_replicas_of_two_devices(four, tiny):
    options = {"drafter": "ngram", "num_speculative_tokens": 3, "tensor_parallel": 2}
    assert four(meshes.constrained, tiny, **options) == meshes.constrained(tiny, drafter=None)


@long
def test_eagle3_with_a_dynamic_tree(four, tiny, tmp_path):
    meant = {"taps": [0, 1, 2], "tokens": TOKENS}
    config = {"draft_vocab_size": len(TOKENS), "eagle_aux_hidden_state_layer_ids": meant["taps"]}
    eagle = RandomEagle(tiny, 3, ["lm_head.weight"], meant=meant, **config)
    for each in ({"tree": DynamicTree(nodes=6, depth=3)}, BLOCK_RULE):
        layout = {"tensor_parallel": 4}
        assert check_like_one_device(four, tiny, layout, eagle.save(tmp_path), **each) > 0


@long
@pytest.mark.parametrize(
    "family",
    [
        MINICPM | {"num_experts": 3, "num_experts_per_tok": 2, "tie_word_embeddings": True},
        {"family": "Qwen3", "attention_bias": True, "num_key_value_heads": 3},
    ],
    ids=["experts", "biases and head norms"],
)
def test_other_layers(four, tmp_path, family):
    model = write_checkpoint(tmp_path, **family)
    check_like_one_device(four, model, {"tensor_parallel": 4}, tokens=24)


@long
@pytest.mark.parametrize(
    "write",
    [partial(write_mtp_model, family="Glm4Moe"), partial(write_qwen3_5, sparse=True), write_pair],
    ids=["glm", "qwen3.5", "gemma4"],
)
def test_a_model_and_the_drafter_that_it_ships_with(four, tmp_path, write):
    model = write(tmp_path / "model")
    check_like_one_device(four, model, {"tensor_parallel": 4}, "mtp", **BLOCK_RULE)


@long
@pytest.mark.parametrize("name", in_ci("olmo3", "gpt-oss", "deepseek-v3"))
def test_every_family(four, tmp_path, name):
    has_mtp = name.startswith(("deepseek", "glm", "qwen3-next"))
    model = write_family(tmp_path, name, mtp=has_mtp)
    drafting = {"drafter": "mtp", **BLOCK_RULE} if has_mtp else {"tokens": 24}
    check_like_one_device(four, model, {"tensor_parallel": 4}, **drafting)


@long
def test_a_quantised_checkpoint_whose_groups_are_cut(four, tmp_path):
    floats = write_checkpoint(tmp_path / "floats", **SIZES)
    model = quantize_folder(floats, tmp_path / "gptq", GPTQ, as_gptq)
    check_like_one_device(four, model, {"tensor_parallel": 4}, tokens=24)


@long
@pytest.mark.parametrize("kind", ["lilicorr", "dspark"])
def test_a_block_drafter(four, tiny, tmp_path, kind):
    drafter = RandomBlock(tiny, kind, attention_sink_bias=True, **CONVOLVED).save(tmp_path)
    check_like_one_device(four, tiny, {"tensor_parallel": 4}, drafter, **BLOCK_RULE)


@long
def test_pages_go_to_their_replicas(four, tmp_path):
    expected = meshes.read_pages(write_parse(tmp_path))
    assert four(meshes.read_pages, tmp_path, tensor_parallel=2) == expected
    assert len(set(map(tuple, expected))) > 1


@long
def test_the_default_drafter_in_int8_under_pressure(four, tiny):
    options = {"quantize": "int8", "kv_dtype": "int8"}
    expected = meshes.answers(tiny, drafter=None, **options)
    found = four(meshes.answers, tiny, data_parallel=2, cache_bytes=110_000, **options)
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]


@long
@pytest.mark.parametrize("platform", ["cpu", "reference"])
def test_each_device_holds_its_share_and_copies_none_of_it(four, tmp_path, platform):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 1024, "head_dim": 32}
    model = write_checkpoint(tmp_path, num_attention_heads=8, num_key_value_heads=4, **sizes)
    whole, quarter = (four(meshes.footprint, model, width, platform) for width in (1, 4))
    assert quarter["weights"] < 0.26 * whole["weights"]
    assert quarter["cache"] == whole["cache"] / 4
    assert quarter["scratch"] < quarter["cache"] / 2


@long
def test_pallas_attention_runs_on_each_shard(four, tmp_path):
    model = write_checkpoint(tmp_path, head_dim=64, num_hidden_layers=1)
    layout = {"tensor_parallel": 2, "data_parallel": 1}
    found = four(meshes.interpreted, model, attention="interpret-tpu", **layout)
    assert found == meshes.interpreted(model)


@long
def test_the_other_commands(four, tiny, tmp_path):
    assert four(meshes.run_commands, tiny, tmp_path) == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tensor_parallel": 2}, "needs 2 devices, but JAX has 1"),
        ({"data_parallel": 0}, "data_parallel"),
        ({"tensor_parallel": "2"}, "tensor_parallel"),
    ],
)
def test_bad_layouts(tiny, options, reason):
    with pytest.raises(SpecjaxError, match=reason):
        Engine(tiny, **options)


def test_a_drafters_degree_must_divide_the_targets(tiny):
    with pytest.raises(SpecjaxError, match="tensor_parallel"):
        Engine(tiny, drafter=Draft(tiny, tensor_parallel=2))
