import numpy as np
import pytest

from specjax import Draft, DynamicTree, Engine, SpecjaxError
from specjax.decode.suspension import CATCH_UP_TOKENS
from specjax.drafters import guard
from specjax.engine.policy.policy import Plan, Policy
from specjax.engine.policy.tree_notation import parse_tree
from tests.support.checkpoints import (
    VOCAB,
    edit_json,
    edit_tensors,
    write_checkpoint,
    write_tokenizer,
)
from tests.support.drafters import proposals_of
from tests.support.equations import TargetEquations
from tests.support.passes import one_bucket, random_text

PROMPT, LENGTH = random_text(140), 61
SMALL = {"platform": one_bucket("cpu"), "max_num_seqs": 1}  # so that few programs are compiled


@pytest.mark.parametrize("rule", ["match", "rejection", "block"])
def test_a_model_that_drafts_for_itself_is_always_right(tiny, rule):
    """A stale cache entry, or noise or options that differ from the target's, would show here."""
    engine = Engine(tiny, drafter=tiny, num_speculative_tokens=3, acceptance=rule, **SMALL)
    sampled = {"temperature": 0.9, "top_p": 0.8, "frequency_penalty": 0.5, "seed": 1}
    for options in ({}, sampled):
        stats = engine.generate(PROMPT, max_new_tokens=60, ignore_eos=True, **options).stats
        assert (stats.rounds, stats.accepted, stats.drafted) == (15, 45, 45)


@pytest.mark.torch
@pytest.mark.parametrize(
    "tree",
    ["[(0,), (0, 0), (0, 0, 0)]", "[(0,), (2,), (0, 0), (0, 1), (2, 0), (0, 0, 0), (0, 1, 0)]"],
)
def test_each_round_accepts_what_transformers_would_draft(tiny, tiny_draft, tree):
    import torch
    from transformers import AutoModelForCausalLM

    engine = Engine(tiny, drafter=tiny_draft, tree=tree, **SMALL)
    pieces = list(engine.stream(PROMPT, max_new_tokens=250, ignore_eos=True))
    text = PROMPT + pieces[-1].result.token_ids
    logits = AutoModelForCausalLM.from_pretrained(tiny_draft)(torch.tensor([text])).logits[0]
    ranks = [
        int((logits[i - 1] > logits[i - 1, text[i]]).sum()) for i in range(len(PROMPT), len(text))
    ]

    expected, paths = [], parse_tree(tree).paths
    while ranks:
        expected.append(1 + max(len(p) for p in paths if p == tuple(ranks[:-1][: len(p)])))
        ranks = ranks[expected[-1] :]
    assert [len(piece.token_ids) for piece in pieces] == expected
    assert {1, 2, 3, 4} <= set(expected)


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    def pad(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = np.concatenate([tensors[name], 1.1 * tensors[name][:29]])

    folder = write_checkpoint(tmp_path_factory.mktemp("padded"))
    edit_tensors(folder, pad)
    edit_json(folder / "config.json", vocab_size=VOCAB + 29)
    return folder


def test_vocabularies_may_differ_by_padding(tiny, padded):
    options = {"max_new_tokens": LENGTH, "ignore_eos": True}
    for target, draft in ((tiny, padded), (padded, tiny)):
        expected = Engine(target, drafter=None, **SMALL).generate(PROMPT, **options)
        result = Engine(target, drafter=draft, num_speculative_tokens=3, **SMALL).generate(
            PROMPT, **options
        )
        assert result.token_ids == expected.token_ids
        assert result.stats.tokens_per_round > 1.5
    assert max(result.token_ids) >= VOCAB  # the draft model was fed ids that it lacks


def test_a_draft_model_has_options_of_its_own(tiny, caplog):
    with caplog.at_level("INFO", "specjax"):
        Engine(tiny, drafter=Draft(tiny, quantize="int8"), dtype="float16")
    assert caplog.messages[:2] == [f"Loading {tiny} (int8)", f"Loading {tiny} (float16)"]


def test_another_tokenizer_is_refused(tiny, tmp_path):
    write_tokenizer(write_checkpoint(tmp_path), turn="<|other|>")
    with pytest.raises(SpecjaxError, match="different tokenizers"):
        Engine(tiny, drafter=tmp_path)


def eagle2_paths(log_probs_after, nodes, depth, top_k):
    """EAGLE-2's tree, as its paper describes it."""
    frontier, recorded = [((), 0.0)], []
    for _ in range(depth):
        children = []
        for path, score in frontier:
            row = log_probs_after(path)
            children += [((*path, int(t)), score + row[t]) for t in np.argsort(-row)[:top_k]]
        recorded += children
        frontier = sorted(children, key=lambda child: -child[1])[:top_k]
    return dict(sorted(recorded, key=lambda node: -node[1])[:nodes])


@pytest.mark.torch
def test_dynamic_trees_are_those_of_eagle2_on_transformers(tiny, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    def sharpen(tensors):
        tensors["lm_head.weight"] *= 5

    edit_tensors(write_checkpoint(tmp_path, disturbance=0.1), sharpen)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    engine = Engine(tiny, drafter=tmp_path, tree=DynamicTree(9, depth=4, top_k=3), **SMALL)
    rounds = proposals_of(engine, PROMPT[:30], max_new_tokens=25, ignore_eos=True)
    for text, found in rounds:

        def log_probs_after(path, text=text):
            return theirs(torch.tensor([[*text, *path]])).logits[0, -1].log_softmax(0).numpy()

        expected = eagle2_paths(log_probs_after, nodes=9, depth=4, top_k=3)
        assert found == pytest.approx({path: np.exp(s) for path, s in expected.items()}, rel=1e-3)
    assert {len(path) for _, found in rounds for path in found} == {1, 2, 3, 4}


def test_a_dynamic_tree_shares_the_targets_noise(tiny):
    engine = Engine(tiny, drafter=tiny, tree=DynamicTree(3, depth=1, top_k=3), **SMALL)
    stats = engine.generate(PROMPT, temperature=2, max_new_tokens=60, ignore_eos=True).stats
    assert stats.tokens_per_round == 2


def test_a_suspended_model_catches_up(tiny, monkeypatch):
    """After a short pause it has read everything; after a long one, all but a stretch."""
    pauses = [*[0] * CATCH_UP_TOKENS, 2, 2, *[0] * (CATCH_UP_TOKENS + 5), 2]
    plans = iter(pauses)

    def plan(self, lengths, bucket, is_mixed):
        shape = self.shapes.shapes[next(plans)]
        return Plan(shape, np.ones(shape.size, np.float32) if shape.size > 1 else None)

    monkeypatch.setattr(guard, "shapes_of", lambda each, real=guard.shapes_of: real(each)[:2])
    monkeypatch.setattr(Policy, "plan", plan)
    monkeypatch.setattr(Policy, "record", lambda *arguments: None)
    rounds = proposals_of(Engine(tiny, drafter=tiny, **SMALL), PROMPT, len(pauses), ignore_eos=True)
    (first, _), (second, _), (third, drafts) = rounds
    assert len(second) == len(first) + 4

    gap = len(second) + 3
    model, read = TargetEquations(tiny), third[:gap] + third[gap + 5 :]
    for _ in range(3):
        read.append(int(model.logits(read)[-1].argmax()))
    assert max(drafts, key=len) == tuple(read[-3:])
