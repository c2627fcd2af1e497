"""Block drafters against four packages, loaded from the files that those wrote."""

import re

import numpy as np
import pytest

from specjax import Engine
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters import TreeShape
from specjax.training.methods import read_method, save_drafter
from tests.support.blocks import CONVOLVED, HEADS, LAYER
from tests.support.checkpoints import VOCAB, as_weights, edit_json, edit_tensors
from tests.support.drafters import proposals_of
from tests.support.eagles import TOKENS, draft_once
from tests.support.equations import check_probabilities
from tests.support.passes import one_bucket, random_text

pytestmark = pytest.mark.torch
TEXT, SIZE, MASK = random_text(37), 4, 7
LAST_TOO = {"target_layer_ids": [1, 4, 7], "mask_token_id": MASK}
IN_MODELOPTS_MEMORY = {
    "feature_norm": "feature_mlp.0",
    "feature_mlp.up_proj": "feature_mlp.1",
    "feature_mlp.down_proj": "feature_mlp.3",
    r"(lilicorr.*\.mlp).up_proj": r"\1.0",
    r"(lilicorr.*\.mlp).down_proj": r"\1.2",
}


@pytest.fixture(autouse=True)
def torch():
    import torch

    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield torch


@pytest.fixture(scope="module")
def target(deep):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(deep)


def randomised(module):
    random = np.random.default_rng(0)
    for name, parameter in module.named_parameters():
        parameter.copy_(parameter.new_tensor(as_weights(name, random.normal(size=parameter.shape))))
    return module.eval()


def qwen3_config(**own):
    from transformers import Qwen3Config

    layer = {key: value for key, value in LAYER.items() if key != "model_type"}
    return Qwen3Config(**layer | {"block_size": SIZE, "num_target_layers": 8} | own)


def inputs_of(torch, target, layers, scale=1):
    """What all but speculators take."""
    streams = target(torch.tensor([TEXT[:-1]]), output_hidden_states=True).hidden_states
    block = torch.tensor([[TEXT[-1], *[MASK] * (SIZE - 1)]])
    return {
        "position_ids": torch.arange(len(TEXT) - 1 + SIZE)[None],
        "noise_embedding": scale * target.model.embed_tokens(block),
        "target_hidden": torch.cat([streams[layer + 1] for layer in layers], dim=-1),
    }


def spread(tokens, scores):
    logits = np.full(VOCAB, -np.inf)
    logits[np.asarray(tokens)] = scores.numpy()
    return logits


def check_logits(deep, folder, logits_after, depth=SIZE - 1):
    shape = TreeShape.from_paths(
        [(0,), (1,), (1, 0), (1, 1), *((0,) * (n + 1) for n in range(depth))]
    )
    found = draft_once(deep, folder, TEXT, shape=shape)
    assert len(found) == depth + 1
    for path, probabilities in found.items():
        check_probabilities(probabilities, logits_after(path))


def greedy_chain(deep, folder, depth=SIZE - 1):
    """The engine's first draft, with its confidences."""
    options = {"num_speculative_tokens": depth, "platform": one_bucket("cpu"), "max_num_seqs": 1}
    ((text, paths),) = proposals_of(Engine(deep, drafter=folder, **options), TEXT, max_new_tokens=1)
    assert text == TEXT
    return list(max(paths, key=len)), list(paths.values())


def test_dflash_of_z_lab(torch, target, deep, tmp_path):
    from dflash.model import DFlashDraftModel

    scales = {"input_embedding_scale": 3, "output_multiplier": 0.7, "final_logit_softcapping": 2}
    config = qwen3_config(
        dflash_config=LAST_TOO | scales,
        layer_types=["sliding_attention", "full_attention"],
        use_sliding_window=True,
        sliding_window=9,
        attention_bias=True,
    )
    (theirs := randomised(DFlashDraftModel(config))).save_pretrained(tmp_path)
    states = theirs(**inputs_of(torch, target, theirs.target_layer_ids, 3))[0, 1:]
    logits = theirs.compute_logits(states, target.lm_head)
    check_logits(deep, tmp_path, lambda path: logits[len(path)].numpy())
    assert greedy_chain(deep, tmp_path)[0] == logits.argmax(dim=-1).tolist()


@pytest.mark.parametrize("producer", ["AngelSlim", "TorchSpec"])
def test_z_labs_model_as_other_producers_spell_it(torch, target, deep, tmp_path, producer):
    from dflash.model import DFlashDraftModel

    theirs = randomised(DFlashDraftModel(qwen3_config(dflash_config=LAST_TOO)))
    theirs.save_pretrained(tmp_path)
    stated = {"architectures": ["QwenDFlashDraftModel"]}
    if producer == "TorchSpec":
        stated = LAST_TOO | {"model_type": "dflash", "dflash_config": None}
        stated |= {"num_target_layers": 3, "target_num_hidden_layers": 8}
        names = {"fc": "context_proj", "hidden_norm": "context_norm", "norm": "final_norm"}

        def rename(tensors):
            for usual, own in names.items():
                tensors[f"{own}.weight"] = tensors.pop(f"{usual}.weight")

        edit_tensors(tmp_path, rename)
    edit_json(tmp_path / "config.json", **stated)
    logits = target.lm_head(theirs(**inputs_of(torch, target, theirs.target_layer_ids)))[0, 1:]
    check_logits(deep, tmp_path, lambda path: logits[len(path)].numpy())


def test_dflash2_of_z_lab(torch, target, deep, tmp_path):
    from dflash.model import DFlash2DraftModel

    config = qwen3_config(
        dflash_config=HEADS["dflash2"] | {"mask_token_id": MASK, "selector_top_k": 16},
        layer_types=["sliding_attention"] * 2,
        use_sliding_window=True,
        sliding_window=3,
        is_causal=False,
    )
    (theirs := randomised(DFlash2DraftModel(config))).save_pretrained(tmp_path)
    states = theirs(**inputs_of(torch, target, theirs.target_layer_ids))[:, 1:]

    def logits_after(path):
        previous, row = torch.tensor([[*TEXT, *path][-1]]), states[:, len(path), None]
        _, candidates, chances = theirs.propose(row, previous, target.lm_head, 1)
        return spread(candidates[0, 0], chances[0, 0].log())

    check_logits(deep, tmp_path, logits_after)
    chosen = theirs.propose(states, torch.tensor(TEXT[-1:]), target.lm_head, 0)[0]
    assert greedy_chain(deep, tmp_path)[0] == chosen[0].tolist()


@pytest.mark.parametrize("kind", ["vanilla", "gated", "rnn"])
def test_dspark_of_specforge(torch, target, deep, tmp_path, kind):
    from specforge.modeling.draft.dspark import DSparkDraftModel

    own = {"markov_head_type": kind, "confidence_head_with_markov": kind != "gated"}
    config = qwen3_config(dflash_config=LAST_TOO | HEADS["dspark"] | own)
    (theirs := randomised(DSparkDraftModel(config))).save_pretrained(tmp_path)
    states = theirs(**inputs_of(torch, target, theirs.target_layer_ids))
    base = target.lm_head(states)

    def after(path):
        previous = torch.tensor([[TEXT[-1], *path, *[0] * SIZE][:SIZE]])
        logits = theirs.apply_logits_head(base, prev_token_ids=previous, hidden_states=states)
        return logits[0], theirs.predict_confidence(states, prev_token_ids=previous)[0].sigmoid()

    check_logits(deep, tmp_path, lambda path: after(path)[0][len(path)].numpy(), SIZE)
    chosen, _ = theirs.markov_head.sample_block_tokens(
        base, first_prev_token_ids=torch.tensor(TEXT[-1:]), hidden_states=states
    )
    tokens, confidences = greedy_chain(deep, tmp_path, SIZE)
    assert tokens == chosen[0].tolist()
    np.testing.assert_allclose(confidences, after(tokens)[1].cumprod(0), rtol=1e-3)


def exported_by_modelopt(deep, folder, head, **options):
    import modelopt.torch.speculative as speculative
    from transformers import AutoModelForCausalLM

    layer = {key: value for key, value in LAYER.items() if key not in ("model_type", "rope_theta")}
    options |= {"dflash_block_size": SIZE, "dflash_mask_token_id": MASK}
    options |= {"dflash_architecture_config": layer | {"target_layer_ids": [1, 5]} | head}
    model = speculative.convert(AutoModelForCausalLM.from_pretrained(deep), [("dflash", options)])
    randomised(model.dflash_module)
    model.get_exporter().export(folder)
    return model.dflash_module


def lattice_of(torch, target, theirs, layers):
    """The scores after any path."""
    given = inputs_of(torch, target, layers)
    states = theirs(**given)[:, None, 1:]
    logs, tokens = target.lm_head(states).log_softmax(-1).topk(theirs.lilicorr.candidate_topk)
    first, pairs = theirs.score_lattice(
        candidate_token_ids=tokens,
        candidate_log_probs=logs,
        pass_hidden=states,
        embed_tokens=target.model.embed_tokens,
        target_hidden=given["target_hidden"].repeat(1, 2, 1),  # it wants a row for the anchor
        anchor_positions=torch.tensor([[len(TEXT) - 1]]),
    )
    first, pairs = theirs.lilicorr.compose_log_factors(start_scores=first, pair_scores=pairs)

    def logits_after(path):
        if not (depth := len(path)):
            return spread(tokens[0, 0, 0], first[0, 0])
        rank = tokens[0, 0, depth - 1].tolist().index(path[-1])
        return spread(tokens[0, 0, depth], pairs[0, 0, depth - 1, rank])

    return logits_after


@pytest.mark.parametrize("changes", [{}, CONVOLVED | {"lilicorr_hidden_size": 0}], ids=["", "wide"])
def test_lilicorr_of_modelopt(torch, target, deep, tmp_path, changes):
    head = {"projector_type": "lilicorr", **HEADS["lilicorr"], "lilicorr_num_layers": 2, **changes}
    weights = {f"dflash_lilicorr_w_{term}": 0.25 for term in ("ce", "pen")}
    weights |= {"dflash_lilicorr_w_margin": 0.0, "dflash_lilicorr_margin": 2.0}
    theirs = exported_by_modelopt(deep, tmp_path, head, dflash_attention_sink=True, **weights)
    logits_after, chosen = lattice_of(torch, target, theirs, [1, 5]), []
    check_logits(deep, tmp_path, logits_after)
    for _ in range(2):  # fewer drafts than the lattice reads
        chosen.append(logits_after(chosen).argmax())
    assert greedy_chain(deep, tmp_path, 2)[0] == chosen


@pytest.mark.parametrize("kind", ["vanilla", "gated"])
def test_dspark_of_modelopt(torch, target, deep, tmp_path, kind):
    """It writes the first kind as DeepSpec does."""
    head = {"projector_type": "dspark", "markov_rank": 10, "markov_head_type": kind}
    theirs = exported_by_modelopt(deep, tmp_path, head | {"use_confidence_head": True})
    states = theirs(**inputs_of(torch, target, [1, 5]))[0]

    def logits_after(path):
        previous, row = torch.tensor([[*TEXT, *path][-1]]), states[len(path), None]
        return (target.lm_head(row) + theirs.markov_step(previous, row)[0])[0].numpy()

    check_logits(deep, tmp_path, logits_after, SIZE)


def check_against_speculators(torch, theirs, target, deep, folder):
    """Its training pass, with one anchor."""
    config, tokens = theirs.config, torch.tensor([[*TEXT, *[0] * 2 * SIZE]])
    streams = target(tokens, output_hidden_states=True).hidden_states
    taps = torch.cat([streams[tap] for tap in config.aux_hidden_state_layer_ids], dim=-1)
    anchor = torch.arange(tokens.shape[1])[None] == len(TEXT) - 1
    passed = theirs._backbone_forward(taps, tokens, anchor, streams[-1], 0 * tokens, max_anchors=1)
    states, base = (rows[:, not config.sample_from_anchor :] for rows in passed[:2])
    ids = np.arange(base.shape[-1]) + (0 if theirs.d2t is None else theirs.d2t.numpy())

    def logits_after(path):
        previous, at = torch.tensor([[TEXT[-1], *path]]), slice(len(path) + 1)
        if selector := getattr(theirs, "candidate_selector", None):
            candidates, scores = selector.select(base[:, at], states[:, at], previous)
            return spread(candidates[0, -1], scores[0, -1])
        logits = base[:, at]
        if markov := getattr(theirs, "markov_head", None):
            logits = logits + markov.block_bias(
                prev_token_ids=previous, hidden_states=states[:, at]
            )
        return spread(ids, logits[0, -1])

    check_logits(deep, folder, logits_after, base.shape[1])


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
def test_a_drafter_that_speculators_wrote(torch, target, deep, tmp_path, kind):
    from speculators import SpeculatorModel

    layer = qwen3_config(
        layer_types=["sliding_attention", "full_attention"],
        use_sliding_window=True,
        sliding_window=99,
    )
    own, tables = HEADS[kind] | {"sample_from_anchor": True, "draft_vocab_size": VOCAB}, ()
    if kind != "dflash2":
        tables = np.isin(np.arange(VOCAB), TOKENS), TOKENS - np.arange(len(TOKENS))
        own = HEADS[kind] | {"draft_vocab_size": len(TOKENS)}
    own |= {"target_layer_ids": [2, 5], "mask_token_id": MASK, "block_size": SIZE}
    theirs = SpeculatorModel.registry[kind].from_training_args(
        layer,
        *map(torch.tensor, tables),
        verifier_name_or_path=str(deep),
        draft_attn_impl="eager",
        **own,
    )
    randomised(theirs).load_verifier_weights()
    theirs.save_pretrained(tmp_path)
    check_against_speculators(torch, theirs, target, deep, tmp_path)


@pytest.mark.parametrize("kind", HEADS)
def test_others_read_what_training_saves(torch, target, deep, tmp_path, kind):
    from modelopt.torch.speculative.plugins.modeling_lilicorr import LiLiCorrModule
    from safetensors.torch import load_file
    from speculators import SpeculatorModel, SpeculatorModelConfig
    from transformers import Qwen3Config

    options = {"block_size": SIZE, "layers": 1, "mask_token_id": MASK, "taps": [2, 6]}
    options |= {"config": HEADS[kind]}
    options |= {"draft_vocab_size": 100} if kind == "dspark" else {}
    student = read_method(kind, options, Checkpoint(deep))[1](np.arange(VOCAB) % 7, 0)
    random = np.random.default_rng(0)
    weights = {n: as_weights(n, random.normal(size=w.shape)) for n, w in student.weights.items()}
    save_drafter(tmp_path, student, weights)
    if kind == "lilicorr":
        config = Qwen3Config.from_pretrained(tmp_path)
        config.update(config.dflash_config)
        theirs, tensors = LiLiCorrModule(config).eval(), load_file(tmp_path / "model.safetensors")
        for served, held in IN_MODELOPTS_MEMORY.items():
            tensors = {re.sub(served, held, name): tensor for name, tensor in tensors.items()}
        theirs.load_state_dict(tensors)
        check_logits(deep, tmp_path, lattice_of(torch, target, theirs, config.target_layer_ids))
    else:
        config = SpeculatorModelConfig.from_pretrained(tmp_path)
        config.transformer_layer_config._attn_implementation = "eager"
        theirs = SpeculatorModel.from_pretrained(tmp_path, config=config)
        check_against_speculators(torch, theirs, target, deep, tmp_path)
