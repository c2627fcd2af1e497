import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import specjax
from specjax import Draft, Engine, Request, SpecjaxError
from specjax.engine.policy.tree_notation import parse_tree
from specjax.engine.scheduling import cache_sizing as sizing
from specjax.models.loading import build as sources
from tests.support.checkpoints import CONTEXT, VOCAB

pytestmark = pytest.mark.usefixtures("no_compilation")

BAD_VALUES = {
    "max_new_tokens": [-1, 1.5, "9", True],
    "min_new_tokens": [-1],
    "temperature": [-0.1, math.nan, math.inf, "hot", 10**400],
    "top_k": [-2, 0.5],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 2],
    "repetition_penalty": [0, -1],
    "frequency_penalty": [2.5],
    "presence_penalty": [-3],
    "logit_bias": [[1], {VOCAB: 1}, {-1: 1}, {"word": 1}, {1: math.nan}, {1: math.inf}],
    "stop": ["", [3], b"x", ["x"] * 257, "x" * 1025, "\ud800"],
    "stop_token_ids": [[VOCAB], ["a"]],
    "ignore_eos": ["no"],
    "seed": [-1, 2**64, 1.0],
    "logprobs": [-1, VOCAB + 1, 1025],
    "prompt_logprobs": [-1, VOCAB + 1, True],
    "logprobs_mode": ["raw_logits", 1],
    "n": [0, 10**9],
    "chat_template_kwargs": ["{}"],
    "tools": ["[]", [{"type": "function"}]],
    "template_date": ["yesterday"],
    "generation_config": ["{}"],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_value_out_of_range_is_refused(plain, name):
    for value in BAD_VALUES[name]:
        with pytest.raises(SpecjaxError, match=f"{name} must"):
            plain.generate("Hi", **{name: value})
        with pytest.raises(SpecjaxError, match=f"{name} must"):
            plain.stream(Request("Hi", **{name: value}))


def test_misspelt_and_misplaced_options(plain, tiny):
    for call, message in [
        (lambda: plain.generate("Hi", temprature=1), "Did you mean 'temperature'"),
        (lambda: Request("Hi", max_tokens=1), "Did you mean 'max_new_tokens'"),
        (lambda: Engine(tiny, drafer=None), "Did you mean 'drafter'"),
        (lambda: specjax.generate("never/loaded", "Hi", quantise=1), "Did you mean 'quantize'"),
        (lambda: Draft("ngram", lookup_max=3), "Did you mean 'prompt_lookup_max'"),
        (lambda: plain.generate("Hi", drafter=None), r"an option of Engine\(...\)"),
        (lambda: plain.generate("Hi", min_new_tokens=3, max_new_tokens=2), "exceeds"),
        (lambda: Engine(tiny, temperature=1), r"an option of generate\(...\)"),
        (lambda: plain.generate("Hi", do_sample=True), "a temperature above 0 samples"),
        (lambda: plain.generate("Hi", chat=True, chat_template="chatml"), "a Jinja template"),
        (lambda: plain.stream("Hi", n=2), "one answer"),
    ]:
        with pytest.raises(SpecjaxError, match=message):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drafter": "ngrams"}, "not one of 'auto'"),
        ({"drafter": 3}, "drafter must be"),
        ({"drafter": specjax.Drafter}, "instance of Drafter"),
        ({"drafter": None, "num_speculative_tokens": 2}, "no drafter"),
        ({"num_speculative_tokens": 129}, "from 0 to 128"),
        ({"num_speculative_tokens": 1, "tree": [(0,)]}, "Give one"),
        ({"acceptance": "greedy"}, "'match', 'rejection', 'block'"),
        ({"acceptance": "block", "tree": [(0,), (1,)]}, "chains only"),
        ({"acceptance": "rejection", "tree": [(1,)]}, "none left out"),
        ({"acceptance": "block", "tree": "dynamic:3"}, "chains only"),
        ({"tree": "dynamic:0"}, "nodes must be an integer from 1 to 128"),
        ({"tree": "dynamic 7"}, "dynamic:NODES"),
        ({"tree": "dynamic:128:128:16"}, "limit is 4096"),
        ({"acceptance": "json:JSONDecoder"}, "a specjax.Rule"),
        ({"drafter": []}, "flat and have 1 to 8"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"quantize": True}, "quantize must be one of 'int8'"),
        ({"platform": "cuda"}, "platform must be one of"),
        ({"platform": "gpu"}, "found no device"),
        ({"max_model_len": CONTEXT + 1}, f"from 2 to {CONTEXT}"),
        ({"max_num_seqs": 0}, "max_num_seqs must"),
        ({"cache_bytes": 10**15}, "only .* is free"),
        ({"cache_bytes": 1000}, "The cache for one sequence"),
        ({"cache_bytes": 100_000, "max_model_len": 300}, "one sequence of 300 tokens"),
    ],
    ids=str,
)
def test_a_bad_engine_option_is_refused(tiny, options, message):
    with pytest.raises(SpecjaxError, match=message):
        Engine(tiny, **options)


def test_with_little_memory(tiny, monkeypatch):
    monkeypatch.setattr(sizing, "free_memory", lambda device: 300_000)
    assert 50 < Engine(tiny).max_model_len < CONTEXT
    with pytest.raises(SpecjaxError, match="Lower max_model_len"):
        Engine(tiny, max_model_len=CONTEXT)
    monkeypatch.setattr(sources, "free_memory", lambda device: 300_000)
    with pytest.raises(SpecjaxError, match="quantize='int8'"):
        Engine(tiny)


def test_both_notations_give_one_tree():
    paths = [(0,), (1,), (2,), (0, 0), (0, 1), (1, 0), (0, 0, 0)]
    children = {0: [1, 2, 3], 1: [4, 5], 2: [6], 4: [7]}
    as_json = {str(node): listed for node, listed in children.items()}
    for tree in (paths, paths[::-1], str(paths), children, str(children), as_json):
        assert parse_tree(tree).parents == (0, 0, 0, 0, 1, 1, 2, 4)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ([], "no drafted node"),
        ({0: []}, "no drafted node"),
        ([(0, 0)], "lacks its parent"),
        ([(0,), (0,)], "twice"),
        ([(-1,)], "ranks"),
        ([0, 1], "not a path"),
        ({1: [2]}, "no root"),
        ({0: [1], 1: [0]}, "reached twice"),
        ({0: [1], 5: [6]}, "not reached"),
        ({0: [2]}, "must take the numbers"),
        ({0: 1}, "not a list of children"),
        ({0: list(range(1, 130))}, "limit is 128"),
        ([(0,)] * 10**6, "limit is 128"),
        ("print(1)", "not a list"),
        pytest.param("[" * 50_000, "not a list", id="deeply nested"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_tree_is_refused(tiny, tree, message):
    with pytest.raises(SpecjaxError, match=message):
        Engine(tiny, tree=tree)


@given(
    st.recursive(
        st.integers(-1, 4) | st.none() | st.text("01"),
        lambda inner: st.lists(inner) | st.dictionaries(st.integers(0, 3), inner),
    )
)
def test_any_value_is_a_tree_or_is_refused(value):
    try:
        shape = parse_tree(value)
    except SpecjaxError:
        return
    assert all(parent < node for node, parent in enumerate(shape.parents) if node)
