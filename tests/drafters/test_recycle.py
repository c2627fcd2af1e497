import collections
import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

from specjax import Draft, DynamicTree, Engine, SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tokenizer import Tokenizer
from specjax.drafters.recycle import drafter as recycle
from specjax.drafters.recycle import seed
from specjax.drafters.recycle.memory import FOLLOWERS, MAX_SIGHTINGS, WINDOW, Memory, hash_contexts
from specjax.ops.api import Picks
from specjax.utils.imports import import_transformers
from tests.support.checkpoints import RECITAL
from tests.support.drafters import proposals_of
from tests.support.passes import random_text

LONG = {"max_new_tokens": 60, "ignore_eos": True}
UNSEEDED = Draft("recycle", seeded=False)


def owners(*numbers):
    return jnp.array(numbers, jnp.uint32)


def test_memory_averages_a_contexts_followers_and_ignores_padding():
    memory = Memory.empty(kinds=1, slots=8, followers=2)
    for key, tokens, chances, live in [
        (3, [5, 6], [0.6, 0.4], True),
        (3, [7, 6], [0.5, 0.5], True),
        (3, [9, 9], [1.0, 0.0], False),
    ]:
        followers = Picks(jnp.array([tokens]), jnp.array([chances]))
        keys = jnp.array([[key]], jnp.uint32)
        memory = memory.record(keys, owners(7), followers, jnp.array([live]))
    keys = jnp.array([[3], [11], [3]], jnp.uint32)
    sightings, (tokens, chances) = memory.recall(keys, owners(7, 7, 8))
    assert (sightings.tolist(), tokens[0, 0].tolist()) == ([[2], [0], [0]], [6, 5])
    np.testing.assert_allclose(chances[0, 0], [0.45, 0.3])
    assert not tokens[1:].any()


def test_rows_of_one_pass_that_share_a_context_all_count():
    keys = jnp.array([[3], [4], [3], [3], [3]], jnp.uint32)
    followers = Picks(jnp.array([[5], [9], [6], [8], [5]]), jnp.ones((5, 1)))
    live = jnp.array([True, True, True, False, True])
    memory = Memory.empty(kinds=1, slots=8, followers=2).record(
        keys, owners(*[0] * 5), followers, live
    )
    sightings, (tokens, chances) = memory.recall(keys[:1], owners(0))
    assert (sightings.tolist(), tokens[0, 0].tolist()) == ([[3]], [5, 6])
    np.testing.assert_allclose(chances[0, 0], [2 / 3, 1 / 3])


def test_the_seed_holds_each_contexts_commonest_followers():
    tokens = np.random.default_rng(0).choice(6, 3000, p=np.arange(1, 7) / 21).tolist()
    memory = Memory(jnp.asarray(seed.count_followers(tokens)))
    window = np.array([5, 4, 3] + [0] * (WINDOW - 3))
    sightings, found = memory.recall(jnp.asarray(hash_contexts(window, seed.SEEDED)), owners(0)[0])
    for kind, places in enumerate(seed.SEEDED):
        context = window[places][::-1].tolist()
        ends = range(len(context), len(tokens))
        counts = collections.Counter(
            tokens[end] for end in ends if tokens[end - len(context) : end] == context
        )
        assert sightings[kind] == counts.total()
        held = [counts[token] for token in found.tokens[kind].tolist()]
        assert held == [count for _, count in counts.most_common(FOLLOWERS)]
        np.testing.assert_allclose(found.chances[kind], np.array(held) / counts.total(), 1e-6)


def test_a_first_request_gets_drafts_from_the_seed_alone(tiny):
    def first_drafts(drafter):
        engine = Engine(tiny, drafter=drafter, tree=DynamicTree(3))
        ((_, drafts),) = proposals_of(engine, list(b"xq Th"), rounds=1)
        return list(drafts)

    assert first_drafts("recycle")[0] == (ord("e"),)
    assert first_drafts(UNSEEDED) == []
    with pytest.raises(SpecjaxError, match="seeded"):
        Engine(tiny, drafter=Draft("recycle", seeded="no"))


def test_the_seed_is_cached_and_no_request_changes_it(tiny, recycling, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tokenizer = Checkpoint(tiny).tokenizer
    entries = seed.seed_entries(tokenizer)
    (path,) = (tmp_path / "specjax/seeds").iterdir()
    stored = path.read_bytes()
    recycling.generate("A secret, a secret.", max_new_tokens=8)
    assert path.read_bytes() == stored

    for damaged in (stored[:1000], stored[:1000].ljust(len(stored), b"\xff")):
        path.write_bytes(damaged)
        np.testing.assert_array_equal(seed.seed_entries(tokenizer), entries)
    monkeypatch.setattr(seed, "count_followers", None)
    np.testing.assert_array_equal(seed.seed_entries(tokenizer), entries)


def test_a_cache_that_cannot_be_entered_stops_no_seed(tiny, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    tokenizer = Checkpoint(tiny).tokenizer
    entries = seed.seed_entries(tokenizer)
    monkeypatch.setattr(seed, "list_safetensors", refuse)
    monkeypatch.setattr(seed, "write_safetensors", refuse)
    np.testing.assert_array_equal(seed.seed_entries(tokenizer), entries)


def test_a_tokenizer_without_english_gets_no_seed():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"A": 0, "C": 1}))
    backend = import_transformers().PreTrainedTokenizerFast(tokenizer_object=words)
    assert seed.seed_entries(Tokenizer(backend)) is None


@pytest.fixture(scope="module")
def recycling(tiny):
    return Engine(tiny, drafter="recycle", tree=DynamicTree(7), max_num_seqs=1)


def test_an_earlier_request_is_recalled(recycling):
    first, again = (recycling.generate(random_text(20), **LONG).stats for _ in range(2))
    assert first.tokens_per_round < 1.3
    assert again.tokens_per_round > 4


def test_the_longest_match_wins_over_the_latest(tiny):
    prompt = [1, 2, 3, 4, 5, 6, 50, 51, 9, 5, 6, 60, 1, 2, 3, 4, 5, 6]
    ((_, drafts),) = proposals_of(Engine(tiny, tree=DynamicTree(3)), prompt, rounds=1)
    assert list(drafts) == [(50,), (50, 51), (50, 51, 9)]


def test_predictions_at_rejected_nodes_are_recycled(reciter):
    """After "a" it drafts "x" from the prompt, in vain, but learns that "y" follows "x"."""
    engine = Engine(reciter, tree=[(0,), (1,)])
    assert engine.generate("ax!a", max_new_tokens=1).text == "b"
    result = engine.generate("x", max_new_tokens=2)
    assert (result.token_ids, result.stats.rounds) == (RECITAL[RECITAL.index(ord("y")) :][:2], 1)


def expected_root_candidates(rounds, prompt, predictions):
    """Yields each round's, from a table that is a dictionary. A round is its text and drafts."""
    table = {}

    def contexts(tokens):
        kinds = [("shared", n, w) for n, w in recycle.SHARED.items()]
        kinds += [("own", n, w) for n, w in recycle.OWN.items()]
        found = {(kind, n, tuple(tokens[::-1][n.start : n.stop])): w for kind, n, w in kinds}
        return found | {len(tokens): recycle.SAME_POSITION}

    def learn(rows):
        sightings = collections.defaultdict(list)
        for tokens, followers in rows:
            for context in contexts(tokens):
                sightings[context].append(followers)
        for context, new in sightings.items():
            count, old = table.get(context, (0, {}))
            counted = new[::-1][:MAX_SIGHTINGS] + [old] * min(count, MAX_SIGHTINGS - 1)
            mean = collections.Counter()
            for followers in counted:
                mean.update({token: p / len(counted) for token, p in followers.items()})
            table[context] = (len(counted), dict(mean.most_common(FOLLOWERS)))

    def candidates(text):
        found = {context: weight for context, weight in contexts(text).items() if context in table}
        votes = {}
        for context, weight in found.items():
            for token, chance in table[context][1].items():
                votes[token] = votes.get(token, 0) + weight * chance / (1 + sum(found.values()))
        return dict(sorted(votes.items(), key=lambda vote: -vote[1]))

    learn([(prompt[:end], {prompt[end]: 1}) for end in range(1, len(prompt))])
    yield candidates(rounds[0][0])
    for (before, drafts), (text, _) in itertools.pairwise(rounds):
        rows = []
        for tokens in (before, *([*before, *path] for path in drafts)):
            followers = predictions(tokens)
            if tokens == text[: len(tokens)]:
                followers = {t: (1 - recycle.TRUTH) * p for t, p in followers.items()}
                followers[text[len(tokens)]] += recycle.TRUTH
            rows.append((tokens, followers))
        learn(rows)
        yield candidates(text)


@pytest.mark.torch
def test_candidates_are_those_of_a_dictionary_filled_by_transformers(tiny):
    import torch
    from transformers import AutoModelForCausalLM

    model, prompt = (
        AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False),
        random_text(90),
    )

    @functools.cache
    def top(tokens):
        chances, ids = model(torch.tensor([tokens])).logits[0, -1].softmax(0).topk(FOLLOWERS)
        return dict(zip(ids.tolist(), (chances / chances.sum()).tolist(), strict=True))

    rounds = proposals_of(
        Engine(tiny, drafter=UNSEEDED, tree=DynamicTree(3, depth=1)), prompt, **LONG
    )
    candidates = expected_root_candidates(rounds, prompt, lambda tokens: top(tuple(tokens)))
    for (_, drafts), expected in zip(rounds, candidates, strict=True):
        assert list(drafts.values()) == pytest.approx(list(expected.values())[:3], rel=1e-3)
        assert drafts == pytest.approx({path: expected[path[0]] for path in drafts}, rel=1e-3)
    assert sum(len(drafts) for _, drafts in rounds) > 100


def test_the_targets_noise_raises_acceptance(tiny):
    """With four tokens as likely as each other, a draft that ignored it would hit one in four."""
    options = {"temperature": 4, "logit_bias": dict.fromkeys(range(4), 99), "seed": 0}
    engine = Engine(tiny, num_speculative_tokens=1)
    stats = engine.generate(random_text(99, vocab=4), max_new_tokens=300, **options).stats
    assert stats.accepted / stats.drafted > 0.45
