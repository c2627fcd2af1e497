import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from specjax import Draft, Engine, SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.factory import make_drafter
from specjax.models.loading.precision import Precision
from specjax.ops.platforms.select import choose_platform
from tests.support.checkpoints import edit_json, edit_tensors, write_checkpoint
from tests.support.eagles import TOKENS, RandomEagle

pytestmark = pytest.mark.usefixtures("no_compilation")
TAPS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture
def folder(deep, tmp_path):
    eagle = RandomEagle(deep, 3, ["lm_head.weight"], meant={"taps": [2, 4, 5], "tokens": TOKENS})
    return eagle.save(tmp_path / "eagle", nested=True, draft_vocab_size=len(TOKENS))


def load(target, drafter):
    return make_drafter(drafter, Checkpoint(target), choose_platform("cpu"), Precision())


@pytest.mark.parametrize(
    ("stated", "taps"),
    [
        ({TAPS: None}, (2, 4, 5)),
        ({TAPS: [8, 1, 3]}, (1, 3, 8)),
        ({"eagle_config": {TAPS: [1, 3, 4]}}, (2, 4, 5)),
        ({"eagle_config": {TAPS: [2, 3, 4]}}, (3, 4, 5)),
        ({"eagle_config": {TAPS: [2, 4, 5]}}, (2, 4, 5)),
        ({"eagle_config": {TAPS: [2, 3, 8]}}, (2, 3, 8)),
        ({"aux_hidden_states_layer_ids": [0, 3, 4]}, (1, 4, 5)),
        ({"eagle_config": {"layer_ids": [1, 3, 4]}}, (1, 3, 4)),
        ({"target_layer_ids": [0, 3, 4]}, (1, 4, 5)),
    ],
    ids=str,
)
def test_each_way_to_state_the_taps(deep, folder, stated, taps):
    edit_json(folder / "config.json", **stated)
    assert load(deep, folder).taps() == taps


@pytest.mark.parametrize(
    ("stated", "dialect", "norms"),
    [
        ({}, "SpecForge", "norm_before_head"),
        ({"_torchspec_version": "0.1.0"}, "TorchSpec", "norm_output, norm_before_head"),
        (
            {"architectures": ["Eagle3LlamaForCausalLM"]},
            "AngelSlim",
            "norm_output, norm_before_head",
        ),
    ],
)
def test_the_default_meaning_of_norm_output_follows_the_producer(
    deep, tmp_path, stated, dialect, norms
):
    stated = {"architectures": ["LlamaForCausalLMEagle3"], "norm_output": True} | stated
    facts = load(deep, RandomEagle(deep, 3).save(tmp_path, **stated)).describe()
    assert (facts["dialect"], facts["norms"]) == (dialect, norms)


def test_speculators_0_3_names_llama_for_any_target(folder, tmp_path):
    target = write_checkpoint(tmp_path / "target", "Qwen3", num_hidden_layers=8)

    def name(architecture):
        made_for = {"verifier": {"architectures": [architecture]}}
        edit_json(folder / "config.json", speculators_version="0.3.0", speculators_config=made_for)

    name("LlamaForCausalLM")
    assert load(target, folder).name == "eagle3"
    name("MistralForCausalLM")
    with pytest.raises(SpecjaxError, match=r"made for the architecture 'MistralForCausalLM'"):
        load(target, folder)


@pytest.mark.parametrize("kind", ["dynamic", "mrope"])
def test_a_rope_that_is_the_default_on_a_short_text(deep, tmp_path, kind):
    plain = load(deep, RandomEagle(deep, 3).save(tmp_path))
    edit_json(tmp_path / "config.json", rope_scaling={"type": kind, "factor": 2})
    assert load(deep, tmp_path).rope.frequencies == plain.rope.frequencies


def test_the_rope_option_replaces_a_scaling_that_is_unknown(deep, tmp_path):
    RandomEagle(deep, 3).save(tmp_path, rope_scaling={"type": "spiral"})
    assert load(deep, Draft(tmp_path, rope=50)).describe()["RoPE"] == "base 50"


def test_a_speculators_checkpoint_brings_its_target(deep, folder):
    assert Engine(folder).drafter == "eagle3"
    assert Engine(folder, drafter="ngram").drafter == "ngram"
    edit_json(folder / "config.json", speculators_config={"verifier": {"name_or_path": "./gone"}})
    with pytest.raises(SpecjaxError, match=r"Give the target as the model.*gone"):
        Engine(folder)
    assert Engine(deep, drafter=folder).drafter == "eagle3"


def test_a_copy_of_the_targets_embedding_is_not_held_twice(tiny, tmp_path):
    eagle = RandomEagle(tiny, 1, ["embed_tokens.weight"])
    assert load(tiny, eagle.save(tmp_path)).describe()["from the target"] == "lm_head.weight"
    shared = load_file(tiny / "model.safetensors")["model.embed_tokens.weight"]
    eagle.tensors["embed_tokens.weight"] = shared
    assert load(tiny, eagle.save(tmp_path)).vocabulary.table is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("norm.weight"), "lacks the tensors 'norm.weight'"),
        (lambda t: t.update(extra=np.ones(3, "float32")), "unknown tensors: 'extra'"),
        (lambda t: t.update(mask_hidden=t["norm.weight"]), "P-EAGLE"),
        (lambda t: t.update({"fusion_fc.weight": t["fc.weight"]}), "legacy layout"),
        (lambda t: t.pop("d2t"), "needs the tensor 'd2t'"),
        (lambda t: t.update(d2t=t["d2t"].astype("float32")), "'d2t', of 100 integers"),
        (lambda t: t.update(d2t=TOKENS), "distinct tokens below 259"),
    ],
)
def test_bad_tensors(deep, folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(SpecjaxError, match=message):
        Engine(deep, drafter=folder)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"speculators_model_type": "eagle"}, "legacy layout"),
        ({"speculators_model_type": "mlp"}, "of the type 'mlp'"),
        ({TAPS: [1, 2, 9]}, "reads layer 9 of 8"),
        ({TAPS: [1, 2]}, r"'fc.weight' has shape \(72, 216\)"),
        ({TAPS: "2,4,5"}, "layer numbers"),
        ({"fc_norm": True}, "lacks the tensors 'fc_norm.0.weight'"),
        ({"num_aux_hidden_states": 4}, "number of its taps"),
    ],
    ids=str,
)
def test_a_bad_config(deep, folder, stated, message):
    edit_json(folder / "config.json", **stated)
    with pytest.raises(SpecjaxError, match=message):
        Engine(deep, drafter=folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 48}, "is not for .* width 72, not 48"),
        ({"vocab_size": 300}, "is not for .* 259 tokens, not 300"),
        ({"family": "Qwen2"}, "is not for .*LlamaForCausalLM.*Qwen2ForCausalLM"),
        ({}, "need a target of 7 layers, but it has 2"),
    ],
    ids=str,
)
def test_another_target(folder, tmp_path, changes, message):
    verifier = {"architectures": ["LlamaForCausalLM"]}
    edit_json(folder / "config.json", speculators_config={"verifier": verifier})
    with pytest.raises(SpecjaxError, match=message):
        Engine(write_checkpoint(tmp_path / "target", **changes), drafter=folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"taps": [2, 2, 9]}, "taps"),
        ({"rope": "other"}, "rope must"),
        ({"tapz": 1}, "'taps'"),
        ({"partial_rotary_factor": 2}, "partial_rotary_factor must"),
    ],
    ids=str,
)
def test_bad_options(deep, folder, options, message):
    with pytest.raises(SpecjaxError, match=message):
        Engine(deep, drafter=Draft(folder, **options))


def test_a_drafter_without_a_target_is_no_model(tiny, tmp_path):
    folder = RandomEagle(tiny, 1).save(tmp_path, architectures=["LlamaForCausalLM"])
    shutil.copy(tiny / "tokenizer.json", folder)
    with pytest.raises(SpecjaxError, match=r"is a drafter.*as the drafter"):
        Engine(folder)
