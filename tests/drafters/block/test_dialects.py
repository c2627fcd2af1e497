"""How the config and the tensors of a block drafter are understood."""

import shutil

import jax
import numpy as np
import pytest

from specjax import Draft, Engine, SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.factory import make_drafter
from specjax.models.loading.precision import Precision
from specjax.ops.platforms.select import choose_platform
from tests.support.blocks import HEADS, RandomBlock
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.gemma4 import write_pair
from tests.support.qwen3_5 import write_qwen3_5

pytestmark = pytest.mark.usefixtures("no_compilation")
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}


def load(target, drafter):
    return make_drafter(drafter, Checkpoint(target), choose_platform("cpu"), Precision())


def as_speculators(block, **own):
    own = block.own | {"aux_hidden_state_layer_ids": [1, 2], "dflash_config": None} | own
    return own | {"speculators_model_type": block.kind, "transformer_layer_config": block.layer}


@pytest.mark.parametrize("kind", HEADS)
def test_each_kind_is_told_without_help(tiny, tmp_path, kind):
    block = RandomBlock(tiny, kind)
    for stated in ({}, {"architectures": ["DFlashDraftModel"]}, as_speculators(block)):
        assert load(tiny, block.save(tmp_path, **stated)).name == kind


def test_torchspec_counts_taps_where_others_count_layers(deep, tmp_path):
    stated = {"model_type": "dflash", "dflash_config": None, "block_size": None, "mask_token_id": 3}
    stated |= {"num_target_layers": 3, "target_num_hidden_layers": 8}
    folder = RandomBlock(deep, target_layer_ids=[0, 0, 0]).save(tmp_path, **stated)
    facts = load(deep, folder).describe()
    assert facts["dialect"] == "TorchSpec"
    assert facts["taps"] == "the inputs of layers [2, 4, 6]"
    assert facts["block"] == "16 rows, fill-in, 15 drafts"
    edit_json(folder / "config.json", target_num_hidden_layers=36)
    with pytest.raises(SpecjaxError, match="36 layers, not 8"):
        load(deep, folder)


def test_the_option_gives_a_block_size_that_the_config_lacks(tiny, tmp_path):
    RandomBlock(tiny, "dspark").save(tmp_path, block_size=None)
    assert load(tiny, Draft(tmp_path, block_size=7)).max_depth == 7


def test_the_dflash_of_deepspec_is_anchor_first(tiny, tmp_path):
    block = RandomBlock(tiny, tables=["embed_tokens", "lm_head"])
    stated = block.own | {"architectures": ["Qwen3DSparkModel"], "dflash_config": None}
    facts = load(tiny, block.save(tmp_path, markov_rank=0, **stated)).describe()
    assert (facts["dialect"], facts["block"]) == ("DeepSpec", "4 rows, anchor-first, 4 drafts")
    assert facts["from the target"] == "nothing"


@pytest.mark.parametrize(
    ("stated", "taps"),
    [
        ({}, (2, 6)),
        ({"target_layer_ids": [6, -1]}, (7, 0)),
        ({"target_layer_ids": [0, 1], "eagle_aux_hidden_state_layer_ids": [3, 4]}, (3, 4)),
    ],
)
def test_taps(deep, tmp_path, stated, taps):
    RandomBlock(deep).save(tmp_path, dflash_config={"mask_token_id": 3}, **stated)
    assert load(deep, tmp_path).taps() == load(deep, Draft(tmp_path, taps=taps)).taps() == taps


def test_of_a_rope_for_each_type_of_layer_it_takes_the_sliding_one(tiny, tmp_path):
    ropes = {"sliding_attention": {"rope_theta": 70.0}, "full_attention": {"rope_theta": 90.0}}
    RandomBlock(tiny).save(tmp_path, rope_parameters=ropes)
    assert load(tiny, tmp_path).describe()["RoPE"] == "base 70"


@pytest.mark.parametrize("write", [write_pair, write_qwen3_5])
def test_it_can_take_the_rope_of_any_target(tmp_path, write):
    model = write(tmp_path / "model")
    rope = Checkpoint(model).config.get("rope_parameters")
    drafter = Draft(RandomBlock(model, layer={"rope_theta": 7.0}).save(tmp_path), rope="target")
    base = rope.get("sliding_attention", rope)["rope_theta"]
    assert load(model, drafter).describe()["RoPE"] == f"base {base:g}"


@pytest.mark.parametrize(
    ("own", "stated", "attention"),
    [
        ({}, {"sliding_window": 9}, "bidirectional"),
        ({}, MIXED, "causal within 9, bidirectional"),
        (
            {},
            MIXED | {"architectures": ["QwenDFlashDraftModel"]},
            "bidirectional within 9, bidirectional",
        ),
        ({"causal": True}, MIXED, "causal within 9, causal"),
        ({"causal": True}, MIXED | {"is_causal": False}, "bidirectional within 9, bidirectional"),
        ({"use_swa": True, "swa_window_size": 5}, {"sliding_window": 9}, "causal within 5"),
    ],
)
def test_masks(tiny, tmp_path, own, stated, attention):
    RandomBlock(tiny, **own).save(tmp_path, **stated)
    assert load(tiny, tmp_path).describe()["attention"] == attention


@pytest.mark.parametrize(("kind", "first"), [("dflash", "causal"), ("dflash2", "bidirectional")])
def test_the_masks_of_speculators(tiny, tmp_path, kind, first):
    block = RandomBlock(tiny, kind, layer=MIXED)
    facts = load(tiny, block.save(tmp_path, **as_speculators(block))).describe()
    assert facts["attention"] == f"{first} within 9, bidirectional"


@pytest.mark.parametrize(
    "names",
    [
        {"markov_head": "logit_head.markov_head", "layers.0": "midlayer"},
        {"markov_head.": "", "confidence_head.proj": "confidence_proj"},
        {"fc": "encoder.fc", "hidden_norm": "encoder.output_norm_enc", "layers": "model.layers"},
    ],
)
def test_other_names_of_tensors(tiny, tmp_path, names):
    def rename(name):
        return next((name.replace(a, b, 1) for a, b in names.items() if name.startswith(a)), name)

    block = RandomBlock(tiny, "dspark")
    folders = block.save(tmp_path / "usual"), block.save(tmp_path / "other", rename)
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(load(tiny, f))) for f in folders))


@pytest.mark.parametrize(
    ("own", "stated", "message"),
    [
        ({"projector_type": "domino"}, {}, "is a Domino drafter"),
        ({}, {"architectures": ["Gemma4DSparkModel"]}, "is a Gemma4DSparkModel"),
        ({}, {"dspark_target_layer_ids": [1]}, "DeepSeek-V4"),
        ({}, {"target_hidden_reduction": "mean"}, "target_hidden_reduction"),
        ({"projector_type": "new"}, {}, "'new'.*kinds are .*dflash2, lilicorr, dspark, eagle3"),
        ({}, {"speculators_model_type": "new"}, "known kinds"),
        ({"sample_from_anchor": True}, {"sample_from_anchor": False}, "disagree"),
        ({"use_swa": True}, {}, "sliding_window"),
        ({"mask_token_id": None}, {}, "mask_token_id"),
        ({"mask_token_id": 259}, {}, "mask_token_id"),
        ({"target_layer_ids": [0, 2]}, {}, "reads layer 3 of 2"),
        ({}, {"num_target_layers": 36}, "36 layers, not 2"),
        ({}, {"block_size": 10**6}, "block_size"),
        ({}, {"has_own_lm_head": True}, "has_own_lm_head"),
        ({}, {"attention_sink_bias": True}, "lacks.*attention_sink_bias"),
        (
            {"conv_group_size": 8},
            {"architectures": ["DFlash2DraftModel"]},
            "lacks.*candidate_selector",
        ),
        ({}, {"architectures": ["LiLiCorrDraftModel"]}, "lilicorr_"),
    ],
)
def test_a_config_is_refused(tiny, tmp_path, own, stated, message):
    with pytest.raises(SpecjaxError, match=message):
        load(tiny, RandomBlock(tiny, **own).save(tmp_path, **stated))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("aux_hidden_norms.0.weight", "is a Laguna drafter"),
        ("markov_head.markov_w1.weight", "markov_w1"),
        ("model.norm.weight", "twice"),
    ],
)
def test_no_tensor_is_dropped(tiny, tmp_path, name, message):
    extra = {name: np.ones(72, np.float32)}
    edit_tensors(RandomBlock(tiny).save(tmp_path), lambda tensors: tensors.update(extra))
    with pytest.raises(SpecjaxError, match=message):
        load(tiny, tmp_path)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("dflash", {"taps": [1]}, "reads 2 layers"),
        ("dflash", {"block_size": 1}, "block_size"),
        ("dflash", {"confidence_threshold": 0.5}, "Only DSpark"),
        ("dspark", {"confidence_threshold": 2}, "confidence_threshold"),
        ("lilicorr", {"anchor_first": True}, "only fill-in"),
        ("lilicorr", {"block_size": 5}, "at most 4 rows"),
    ],
)
def test_bad_options(tiny, tmp_path, kind, options, message):
    with pytest.raises(SpecjaxError, match=message):
        load(tiny, Draft(RandomBlock(tiny, kind).save(tmp_path), **options))


def test_it_drafts_no_further_than_its_block(tiny, tmp_path):
    with pytest.raises(SpecjaxError, match="at most 3 tokens ahead"):
        Engine(tiny, drafter=RandomBlock(tiny).save(tmp_path), num_speculative_tokens=4)


def test_it_is_no_model(tiny, tmp_path):
    shutil.copy(tiny / "tokenizer.json", RandomBlock(tiny).save(tmp_path))
    with pytest.raises(SpecjaxError, match="as the drafter"):
        Engine(tmp_path)


def test_an_unknown_model_gets_the_list_of_kinds(tiny, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "other") / "config.json", architectures=["Medusa"])
    with pytest.raises(SpecjaxError, match=r"'Medusa'.*known kinds.*mtp.*dflash"):
        load(tiny, tmp_path / "other")
