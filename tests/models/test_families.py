"""What holds for every family: transformers' logits, and the same bits however they are reached."""

import json

import numpy as np
import pytest

import specjax
from specjax import Engine, SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters import TreeShape
from specjax.models.loading.load import abstract_model
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.families import (
    FAMILIES,
    MULTIMODAL,
    config_of,
    in_ci,
    write_by_transformers,
    write_family,
)
from tests.support.passes import PLATFORMS, Model, check_equal_bits, one_bucket, random_text

TEXT = random_text(60)


def their_logits(model):
    import torch

    return model(torch.tensor([TEXT]), use_cache=False).logits[0].numpy()


@pytest.mark.torch
@pytest.mark.parametrize("name", FAMILIES | MULTIMODAL)
def test_logits_are_those_of_transformers(name, tmp_path):
    expected = their_logits(write_by_transformers(tmp_path, name))
    np.testing.assert_allclose(Model(tmp_path).logits(TEXT, chunk=32), expected, atol=2e-4)
    (tmp_path / "config.json").write_text(json.dumps(config_of(name)))
    np.testing.assert_allclose(Model(tmp_path, "reference").logits(TEXT), expected, atol=2e-4)


@pytest.mark.torch
def test_qwen3_vl_with_its_experts_inputs_first(tmp_path):
    """As it was published. Its first matrix is square, so only the second shows the layout."""
    model = write_by_transformers(tmp_path, "qwen3-vl-moe")
    stacks = {n: t.numpy() for n, t in model.state_dict().items() if ".experts." in n}
    assert {stack.shape for stack in stacks.values()} == {(5, 72, 72), (5, 72, 36)}
    turned = {name: stack.swapaxes(1, 2).copy() for name, stack in stacks.items()}
    edit_tensors(tmp_path, lambda tensors: tensors.update(turned))
    np.testing.assert_allclose(Model(tmp_path).logits(TEXT), their_logits(model), atol=2e-4)


@pytest.mark.long
@pytest.mark.optimized
@pytest.mark.parametrize(
    "name", in_ci("qwen3-moe", "granite", "olmo3", "ministral3", "gemma2", "gpt-oss", "deepseek-v3")
)
def test_logits_are_bitwise_equal_in_any_chunk_batch_or_tree(name, tmp_path):
    # LongRoPE's factors follow a text's length, which the trees of this check do not state.
    changes = {"original_max_position_embeddings": 400} if name == "phi-4" else {}
    check_equal_bits(Model(write_family(tmp_path, name, **changes), dtype="bfloat16"))


@pytest.mark.long
@pytest.mark.parametrize("name", in_ci("deepseek-v3"))
def test_the_drafter_contract(name, tmp_path):
    has_mtp = name.startswith(("deepseek", "glm", "qwen3-next"))
    model = write_family(tmp_path, name, mtp=has_mtp)
    tree = TreeShape.from_paths([(0,), (1,), (0, 0), (1, 0)])
    drafter = "auto" if has_mtp else "recycle"
    specjax.testing.check_drafter(drafter, model, shapes=[tree], learns=not has_mtp)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_latent_cache_holds_one_vector_for_a_token(platform, tmp_path):
    model = Model(write_family(tmp_path, "deepseek-v3", qk_rope_head_dim=32), platform)
    (layer, _), _ = model.empty(1, model.platform.page_size)
    entries = layer if platform == "cpu" else layer.entries
    assert entries[0].size == model.platform.page_size * (32 + 32)


@pytest.mark.parametrize("name", ["deepseek-v3.2", "glm-5"])
def test_sparse_attention_limits_the_context_to_where_it_is_exact(name, tmp_path):
    model = write_family(tmp_path, name, index_topk=40)
    with pytest.raises(SpecjaxError, match=r"max_model_len .* to 40"):
        Engine(model, max_model_len=41)
    assert Engine(model, platform=one_bucket("cpu")).max_model_len == 40


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("granite-4", {"layer_types": ["mamba", "attention"]}, "Granite's Mamba layers"),
        ("granite-4", {"num_local_experts": 4}, "Granite's experts"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "'scoring_func' must be"),
        ("smollm3", {"no_rope_layers": [1]}, "each of the 2 layers"),
        ("gemma3", {"use_bidirectional_attention": True}, "false in a model that generates"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "'mistral4' .* not supported"),
    ],
)
def test_a_variant_that_computes_something_else_is_refused(name, changes, message, tmp_path):
    edit_json(tmp_path / "config.json", **config_of(name) | changes)
    with pytest.raises(SpecjaxError, match=message):
        Engine(tmp_path)


def test_gemma3_has_the_sizes_that_its_published_config_leaves_out(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    names = ["Gemma3ForConditionalGeneration"]
    edit_json(tmp_path / "config.json", architectures=names, text_config=text)
    config = abstract_model(Checkpoint(tmp_path).config)[0].config
    assert (config.vocab_size, config.heads, config.kv_heads, config.head_dim) == (
        262208,
        8,
        4,
        256,
    )
    assert [rope.base for rope in config.ropes[4:7]] == [1e4, 1e6, 1e4]
