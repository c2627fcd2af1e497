"""Block drafters against their equations, evaluated on whole texts."""

import dataclasses

import numpy as np
import pytest
from scipy.special import softmax

from specjax import Draft, DynamicTree, Engine
from specjax.drafters.block.drafter import BlockDrafter
from specjax.testing import check_drafter
from tests.support.blocks import CONVOLVED, HEADS, RandomBlock
from tests.support.checkpoints import CONTEXT
from tests.support.drafters import proposals_of
from tests.support.eagles import TREE, draft_once
from tests.support.equations import check_probabilities
from tests.support.families import write_by_transformers
from tests.support.passes import PLATFORMS, one_bucket, random_text
from tests.support.pickles import write_torch_file
from tests.support.watching import check_every_round, watch

long = pytest.mark.long
TEXT = random_text(37)
SMALL = {"platform": one_bucket("cpu"), "max_num_seqs": 1}


def check_once(target, drafter, equations, platform="cpu"):
    for path, found in draft_once(target, drafter, TEXT, platform).items():
        check_probabilities(found, equations.logits(TEXT, path))


@pytest.mark.parametrize("kind", ["dspark", pytest.param("dflash2", marks=long)])
def test_every_round_drafts_by_the_equations(tiny, tmp_path, monkeypatch, kind):
    def propose(self, state, context, real=BlockDrafter.propose):
        return real(self, state, dataclasses.replace(context, shares_noise=False))

    monkeypatch.setattr(BlockDrafter, "propose", propose)  # so that it tells its probabilities
    block = RandomBlock(tiny, kind, selector_top_k=64 * (kind == "dflash2"))
    prompts = [[5], random_text(70), random_text(70)[:66]]
    engine = watch(tiny, TREE, block.save(tmp_path))
    stats = check_every_round(engine, block.equations().logits, prompts, max_new_tokens=16)
    assert stats[-1].shared_tokens == 64


@pytest.mark.torch
def test_dflash_reads_the_states_that_transformers_gives_for_gpt_oss(tiny, tmp_path):
    import torch

    theirs = write_by_transformers(tmp_path / "target", "gpt-oss")

    def states(text):
        output = theirs(torch.tensor([text]), output_hidden_states=True)
        streams = [each[0].numpy() for each in output.hidden_states]
        return streams[-1], streams

    block = RandomBlock(tiny, "dflash")  # the two targets have the same sizes
    equations = block.equations()
    equations.target.states = states
    equations.target.embedding = theirs.model.embed_tokens.weight.numpy()
    equations.target.head = theirs.lm_head.weight.numpy()
    check_once(tmp_path / "target", block.save(tmp_path / "drafter"), equations)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_all_options_of_the_backbone(tiny, tmp_path, platform):
    own = CONVOLVED | {"attention_sink_bias": True, "attention_value_scale": 0.6}
    own |= {"no_rope_layers": [1], "use_swa": True, "swa_window_size": 2, "causal": False}
    own |= {"input_embedding_scale": 2, "target_layer_ids": [1, -1], "is_neox_style": False}
    own |= {"partial_rotary_factor": 0.75}
    layer = {"attention_bias": True, "hidden_size": 40, "target_hidden_size": 72}
    block = RandomBlock(tiny, tables=["embed_tokens", "lm_head"], layer=layer, **own)
    mask = np.linspace(-1, 1, 40, dtype=np.float32)
    write_torch_file(block.save(tmp_path) / "mask_embedding.pt", {"embedding": mask})
    meant = {"windows": [2, 2], "mask_row": mask, "neighbours_turn_together": True}
    check_once(tiny, tmp_path, block.equations(**meant), platform)


def test_each_reading_can_be_switched(tiny, tmp_path):
    block = RandomBlock(tiny)
    options = {"normed_tap": False, "anchor_first": True, "block_size": 6}
    drafter = Draft(block.save(tmp_path), taps=[1, 2], causal=True, embed_scale=2, **options)
    meant = {"target_layer_ids": [0, 1], "causal_layers": [True] * 2, "input_embedding_scale": 2}
    check_once(tiny, drafter, block.equations(**options, **meant))


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_a_tree_holds_the_likeliest_paths(tiny, tmp_path, kind):
    block, nodes = RandomBlock(tiny, kind, output_multiplier=4), 7
    equations, unary = block.equations(), block.equations(selector_top_k=0)

    def paths_from(path, chance):
        if len(path) == 3 or chance < 1e-3:
            return {}
        chances = softmax(equations.logits(TEXT, path))
        chances *= softmax(unary.logits(TEXT, path))[chances > 0].sum()  # what the candidates hold
        found = {(*path, int(t)): chance * chances[t] for t in np.argsort(-chances)[:nodes]}
        return found | {p: c for child in found.items() for p, c in paths_from(*child).items()}

    engine = Engine(tiny, drafter=block.save(tmp_path), tree=DynamicTree(nodes), **SMALL)
    ((_, found),) = proposals_of(engine, TEXT, max_new_tokens=1)
    expected = dict(sorted(paths_from((), 1).items(), key=lambda pair: -pair[1])[:nodes])
    assert found == pytest.approx(expected, rel=1e-3)
    assert 1 < max(map(len, found)) < len(found)


def test_a_chain_stops_at_the_first_doubt(tiny, tmp_path):
    block = RandomBlock(tiny, "dspark")
    drafter, equations = Draft(block.save(tmp_path), confidence_threshold=0.3), block.equations()
    engine, lengths = Engine(tiny, drafter=drafter, num_speculative_tokens=4, **SMALL), set()
    for text, paths in proposals_of(engine, TEXT, max_new_tokens=24, ignore_eos=True):
        chain = ()
        while len(chain) < 4 and equations.confidence(text, chain) >= 0.3:
            chain += (equations.logits(text, chain).argmax(),)
        assert max(paths, key=len, default=()) == chain
        lengths.add(len(chain))
    assert len(lengths) > 2


def test_a_block_may_reach_past_the_context(tiny, plain, tmp_path):
    """The drafter's rows must not land on the last page's earlier slots."""
    block = RandomBlock(tiny, layer={"block_size": 40})
    engine = Engine(tiny, drafter=block.save(tmp_path), num_speculative_tokens=1, **SMALL)
    prompt, options = random_text(CONTEXT - 4), {"ignore_eos": True, "max_new_tokens": 4}
    found = proposals_of(engine, prompt, **options)
    assert found[-1][0] == [*prompt, *plain.generate(prompt, **options).token_ids][:-1]
    for text, paths in found:
        assert list(paths) == [(block.equations().logits(text, ()).argmax(),)]


@long
@pytest.mark.parametrize("kind", HEADS)
def test_the_contract(tiny, tmp_path, kind):
    block = RandomBlock(tiny, kind, layer={"num_hidden_layers": 1})
    check_drafter(block.save(tmp_path), tiny, platform=one_bucket("cpu", mixed=kind == "dflash2"))
