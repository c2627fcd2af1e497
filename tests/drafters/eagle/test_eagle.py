"""Draft probabilities in every dialect, against equations that share nothing with the product."""

import numpy as np
import pytest

from specjax import Draft, Engine, Request
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.factory import make_drafter
from specjax.models.loading.precision import Precision
from specjax.testing.spy import WatchedEngine
from tests.support.checkpoints import VOCAB, edit_tensors, write_checkpoint
from tests.support.eagles import TOKENS, TREE, RandomEagle, by_path, draft_once, minicpm_eagle
from tests.support.equations import check_probabilities
from tests.support.passes import one_bucket, random_text
from tests.support.pickles import convert_to_torch_file, write_torch_file

TEXT = random_text(37)
HEAD, EMBEDDING, FIRST_NORM = (
    f"{name}.weight" for name in ("lm_head", "embed_tokens", "layers.0.input_layernorm")
)
REDUCED = {"draft_vocab_size": len(TOKENS), "meant": {"taps": [2, 4, 5], "tokens": TOKENS}}
SPECFORGE = {"spelling": "midlayer", "architectures": ["LlamaForCausalLMEagle3"]}
TAPS = "eagle_aux_hidden_state_layer_ids"


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def check_drafts(eagle, drafter, platform="cpu"):
    equations, found = eagle.equations(), draft_once(eagle.target, drafter, TEXT, platform)
    assert sorted(map(len, found)) == [0, 1, 1, 2]
    for path, probabilities in found.items():
        check_probabilities(probabilities, equations.logits(TEXT, path))


@pytest.mark.parametrize("platform", ["cpu", long("reference")])
def test_eagle_in_a_pickle_with_a_bias_and_a_logit_scale(tiny, tmp_path, platform):
    eagle = RandomEagle(tiny, 1, ["fc.bias", EMBEDDING], logit_scale=0.7, rope_theta=500.0)
    convert_to_torch_file(eagle.save(tmp_path, max_position_embeddings=8))
    check_drafts(eagle, tmp_path, platform)


def test_eagle_of_two_layers_for_qwen2(tmp_path):
    target = write_checkpoint(tmp_path / "target", "Qwen2", tie_word_embeddings=True)
    eagle = RandomEagle(target, 1, family="Qwen2", num_hidden_layers=2)
    check_drafts(eagle, eagle.save(tmp_path / "eagle", model_type="qwen2", qkv_bias=True))


def test_mistrals_own_eagle(tmp_path):
    target = write_checkpoint(tmp_path / "target", "Mistral", sliding_window=9)
    growth = {"beta": 0.5, "original_max_position_embeddings": 10}
    eagle = RandomEagle(
        target,
        1,
        [FIRST_NORM, "norm.weight"],
        meant={"neighbours_turn_together": True},
        llama_4_scaling=growth,
        sliding_window=20,
    )
    check_drafts(eagle, eagle.save(tmp_path / "eagle", "mistral"))


def test_minicpms_eagle_for_vllm(tmp_path):
    eagle = minicpm_eagle(tmp_path / "target", [HEAD, EMBEDDING], mup_denominator=7)
    folder = eagle.save(tmp_path / "eagle", "minicpm for vllm")
    edit_tensors(folder, lambda tensors: tensors.update({"model.norm.weight": np.ones(72)}))
    check_drafts(eagle, folder)


def test_minicpms_eagle_with_a_list_of_frequent_tokens(tmp_path):
    eagle = minicpm_eagle(tmp_path / "target", meant={"tokens": TOKENS[::-1]})
    folder = eagle.save(tmp_path / "eagle")
    write_torch_file(folder / "freq_100.pt", TOKENS[::-1].tolist())
    check_drafts(eagle, folder)


FORMS = {
    "original": ({"extras": [HEAD], **REDUCED}, {"spelling": "midlayer"}),
    "speculators, with the target's rows for a head": (
        {"extras": ["input_norm.weight"], "norm_before_fc": True, "norm_output": True, **REDUCED},
        {"nested": True},
    ),
    "SpecForge, with a raw head": (
        {"extras": [HEAD, EMBEDDING], "meant": {"taps": [2, 3, 8], "raw_head": True}},
        SPECFORGE | {"norm_output": False, "eagle_config": {TAPS: [1, 2, 7]}},
    ),
    "SpecForge, whose feedback is never normed": ({}, SPECFORGE | {"norm_output": True}),
    "narrower than its target": (
        {"extras": [HEAD, EMBEDDING], "hidden_size": 48, "target_hidden_size": 72},
        {"draft_vocab_size": VOCAB},
    ),
    "no taps": ({"meant": {}}, {"eagle_config": {"use_aux_hidden_state": False}}),
    "two normed taps, biases and a window": (
        {"extras": ["fc_norm.0.weight", "fc_norm.1.weight"], "meant": {"taps": [0, 8]}}
        | {"attention_bias": True, "sliding_window": 5, "norm_before_residual": True},
        {"fc_norm": True, TAPS: [0, 8], "layer_types": ["sliding_attention"]},
    ),
    "RoPE on a third of each head": ({"partial_rotary_factor": 1 / 3}, {}),
    "two layers of Qwen3": ({"family": "Qwen3", "num_hidden_layers": 2}, {"model_type": "qwen3"}),
}


@pytest.mark.parametrize("form", [*list(FORMS)[:2], *map(long, list(FORMS)[2:])])
def test_eagle3(form, deep, tmp_path):
    eagle = RandomEagle(deep, 3, **FORMS[form][0])
    check_drafts(eagle, eagle.save(tmp_path, **FORMS[form][1]))


@pytest.mark.long
def test_options_override_the_checkpoint(deep, tmp_path):
    eagle = RandomEagle(deep, 3, meant={"taps": [1, 2, 3], "norm_before_residual": True})
    folder = eagle.save(tmp_path, rope_theta=50.0)
    check_drafts(eagle, Draft(folder, taps=[1, 2, 3], rope="target", norm_before_residual=True))


@pytest.mark.parametrize("version", [long(1), 3])
def test_every_round_drafts_as_the_equations_do(version, tiny, tmp_path):
    """Whatever was rejected before, in a batch and after a pause."""
    taps = [0, 1, 2] if version == 3 else []
    eagle = RandomEagle(tiny, version, meant={"taps": taps})
    target = Checkpoint(tiny)
    platform = one_bucket("cpu")
    drafter = make_drafter(eagle.save(tmp_path, **{TAPS: taps}), target, platform, Precision())
    engine = WatchedEngine(target, drafter, TREE, platform, max_num_seqs=2)
    options = {"temperature": 1, "max_new_tokens": 30, "logit_bias": dict.fromkeys(range(3), 7)}
    requests = [Request(random_text(n), seed=n, ignore_eos=True, **options) for n in (2, 70)]
    results, sightings = engine.run(requests, drafting=[True, True, True, False, False])

    equations, bias = eagle.equations(), 7 * (np.arange(VOCAB) < 3)
    for seen in sightings:
        for path, found in by_path(seen.tokens, seen.parents.tolist(), seen.probabilities).items():
            check_probabilities(found, equations.logits(seen.text, path) + bias)
    assert 5 < sum(result.stats.accepted for result in results) < 50


@pytest.mark.long
@pytest.mark.parametrize(
    ("version", "options"),
    [(1, {"tree": "dynamic:6"}), (3, {"num_speculative_tokens": 3, "acceptance": "block"})],
)
def test_the_greedy_answer_is_that_of_plain_decoding(version, options, tiny, plain, tmp_path):
    eagle = RandomEagle(tiny, version, meant={"taps": [0, 1, 2]})
    folder = eagle.save(tmp_path, **{TAPS: [0, 1, 2]})
    engine = Engine(tiny, drafter=folder, platform=one_bucket("cpu"), max_num_seqs=2, **options)
    options = {"max_new_tokens": 40, "logit_bias": dict.fromkeys(range(3), 9)}
    for prompt, result in zip([[5], TEXT], engine.generate([[5], TEXT], **options), strict=True):
        assert result.token_ids == plain.generate(prompt, **options).token_ids
        assert result.stats.accepted
