import dataclasses
import json
import math
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pydantic
import pytest
import regex

from specjax import Engine, Request, SpecjaxError
from specjax.core.parallel.hosts import Hosts
from specjax.drafters.recycle.drafter import Recycle
from specjax.engine.policy.planner import Planner
from specjax.engine.policy.policy import Plan
from specjax.engine.structured import compiler
from specjax.engine.structured.legal_trees import legal_tree
from specjax.ops.platforms.select import choose_platform
from tests.support import neuron
from tests.support.accelerators import draft_shapes
from tests.support.checkpoints import EOS, VOCAB, write_checkpoint, write_reciter
from tests.support.drafters import Oracle, switch_at_random, texts_of
from tests.support.engines import check_nothing_is_held, core_of, record_batches
from tests.support.grammars import REGEX, REQUESTS, SCHEMA, check_answers, ids_of
from tests.support.passes import one_bucket
from tests.support.tokenizers import KINDS, both_tokenizers

SMALL = {"max_num_seqs": 3, "max_model_len": 128}
THINKS = "{% for m in messages %}{{ m.content }}{% endfor %}{# <think> #}{{ opening }}"


@pytest.fixture(scope="module")
def alone(tiny):
    return Engine(tiny, drafter=None, platform=one_bucket("cpu"), **SMALL)


@pytest.fixture(scope="module")
def expected(alone):
    return [alone.generate(request) for request in REQUESTS]


@pytest.fixture(scope="module")
def drafting(tiny):
    return Engine(tiny, platform=one_bucket("cpu"), tree="dynamic:7", **SMALL)


def constraint_of(engine, prompt="a", **options):
    (request,), _ = engine.prepare(prompt, options, "a test")
    return request.constraint


def paths_of(nodes):
    paths = [b""]
    for node in nodes[1:]:
        paths.append(paths[node.parent] + bytes([node.token]))
    return paths[1:]


def test_answers_fit_their_constraints(expected):
    check_answers(expected)


def test_each_token_is_the_best_that_another_regex_engine_allows(alone, expected):
    result = alone.generate(REQUESTS[1], logprobs=VOCAB)
    assert result.token_ids == expected[1].token_ids
    text = ""
    for token, entry in zip(result.token_ids, result.logprobs, strict=True):
        assert len(entry.top) == VOCAB  # raw log-probabilities know no mask
        legal = [t for t in range(128) if regex.fullmatch(REGEX, text + chr(t), partial=True)]
        legal += [EOS] * bool(re.fullmatch(REGEX, text))
        assert token == max(legal, key=entry.top.get)
        text += chr(token)


def test_the_mask_comes_before_temperature_and_filters(alone):
    options = {"choices": ["a", "b", "c"], "temperature": 0.7, "logprobs": VOCAB, "seed": 0}
    raw = alone.generate("Hi", **options).logprobs[0].top
    found = alone.generate("Hi", **options, top_k=2, logprobs_mode="processed").logprobs[0].top
    best = sorted(b"abc", key=raw.get)[1:]
    total = sum(math.exp(raw[token] / 0.7) for token in best)
    assert found == pytest.approx({t: raw[t] / 0.7 - math.log(total) for t in best}, abs=1e-4)


def test_a_mixed_batch_with_drafts_gives_the_same_tokens(drafting, expected):
    results = drafting.generate(REQUESTS)
    assert ids_of(results) == ids_of(expected)
    assert results[0].stats.tokens_per_round > 3
    check_nothing_is_held(core_of(drafting).scheduler)


@pytest.mark.long
def test_overlap_chunks_and_a_changing_policy_change_nothing(tiny, expected, monkeypatch):
    """vLLM's #49694 and #29821: illegal drafts under overlap, and a prompt in chunks."""
    switch_at_random(monkeypatch)
    batches = record_batches(monkeypatch)
    platform = dataclasses.replace(
        one_bucket("cpu", mixed=True), overlaps=True, chunk_buckets=(8,), context_buckets=()
    )
    results = Engine(tiny, platform=platform, **SMALL).generate(REQUESTS)
    assert ids_of(results) == ids_of(expected)
    assert any(not c.is_last for b in batches if b.prefill for c in b.prefill.chunks)
    assert len({batch.round.plan.shape for batch in batches if batch.round}) > 1


def test_a_grammar_gets_long_drafts_unless_they_would_slow_a_free_request(alone):
    planner = Planner(draft_shapes(choose_platform("cpu"), Recycle()), Hosts())
    prompts = ["a", Request("b", choices=["a long run"])]
    (free, forced), _ = alone.prepare(prompts, {}, "a test")
    plain, wide = planner.shapes.for_batch(2)
    plan, nodes = planner.for_grammars(Plan(plain, None), [forced], 2)
    assert (plan.shape, nodes) == (wide, wide.size)
    assert planner.for_grammars(plan, [forced, free], 2)[1] == 2


@pytest.mark.long
@pytest.mark.parametrize("rule", ["rejection", pytest.param("block", marks=pytest.mark.soak)])
def test_under_another_rule_only_free_samples_depend_on_the_drafter(
    tiny, tiny_draft, expected, rule
):
    options = {"drafter": tiny_draft, "num_speculative_tokens": 3, "acceptance": rule}
    engine = Engine(tiny, platform=one_bucket("cpu"), **options, **SMALL)
    *constrained, free = engine.generate(REQUESTS)
    assert ids_of(constrained) == ids_of(expected[:-1])
    assert free.token_ids == engine.generate(REQUESTS[-1]).token_ids


@pytest.mark.long
@pytest.mark.parametrize("own", [pytest.param({}, marks=pytest.mark.soak), neuron.ON_HOST])
def test_on_neuron(tiny, alone, own):
    requests = [Request(each.prompt[:9], **each.options) for each in REQUESTS[7:]]
    buckets = {"context_length_buckets": [16], "token_gen_buckets": [40]}
    engine = neuron.simulated(tiny, own | buckets, drafter="ngram", num_speculative_tokens=3)
    engine.warmup(grammars=True)
    with neuron.nothing_compiled():
        results = engine.generate(requests)
    assert ids_of(results) == ids_of(alone.generate(requests))


def test_forbidden_drafts_are_not_verified_and_forced_tokens_join(alone):
    constraint = constraint_of(alone, choices=["abc", "bd", "c"])
    tokens = [0, *b"xab", ord("q"), ord("a")]
    parents = [0, 0, 0, 0, 2, 1]
    nodes = legal_tree(constraint, [], tokens, parents, 8, 7)
    assert paths_of(nodes) == [b"a", b"ab", b"abc", b"b", b"bd"]
    assert paths_of(legal_tree(constraint, [], tokens, parents, 3, 2)) == [
        b"a",
        b"ab",
    ]


def test_a_finished_matcher_is_not_advanced(alone):
    """vLLM's #42619. The stop token would go unrecorded, so a rollback would undo another."""
    constraint = constraint_of(alone, choices=["a", "bc"])
    tokens = [0, ord("a"), EOS, ord("a"), ord("b")]
    for _ in range(2):
        nodes = legal_tree(constraint, [], tokens, [0, 0, 1, 2, 0], 8, 7)
        assert paths_of(nodes) == [b"a", b"b", b"bc"]
    assert constraint.error is None


def test_reasoning_may_end_in_the_middle_of_a_round(alone):
    """vLLM's #44993. Only the branch on which it ends is held to the regex."""
    options = {"chat": True, "chat_template": THINKS, "regex": "[0-9]{4}", "max_new_tokens": 30}
    options |= {"chat_template_kwargs": {"opening": "<think>"}, "seed": 0}
    (request,), _ = alone.prepare("Hi", options, "a test")
    drafts = [0, *b"nk>", *b">7"]
    nodes = legal_tree(request.constraint, [*b"so</thi"], drafts, [0, 0, 1, 2, 3, 3], 8, 7)
    assert paths_of(nodes) == [b"n", b"nk", b"nk>", b"nk>7"]
    other_branch = legal_tree(request.constraint, [*b"so</thi"], [0, *b"x>"], [0, 0, 1], 8, 7)
    assert paths_of(other_branch) == [b"x", b"x>"]


@pytest.mark.long
def test_an_answer_follows_its_reasoning(tmp_path):
    thought = b"abc</think>x"
    model = write_reciter(tmp_path, [*b":", *thought])
    prompt = [{"role": "assistant", "content": "<think>:"}]
    options = {
        "chat_template": THINKS,
        "continue_final_message": True,
        "choices": ["yes"],
        "seed": 0,
    }
    result = Engine(model, drafter=None, platform=one_bucket("cpu")).generate(prompt, **options)
    assert re.fullmatch(r"abc</think>\n*yes", result.text)
    assert (result.reasoning, result.content) == ("abc", "yes")

    oracle = Oracle(texts_of([result]), VOCAB)
    engine = Engine(model, drafter=oracle, num_speculative_tokens=17, platform=one_bucket("cpu"))
    drafted = engine.generate(prompt, **options)
    assert (drafted.token_ids, drafted.stats.rounds) == (result.token_ids, 1)


def test_the_grammar_wins_over_every_ban(drafting):
    bans = {"logit_bias": {ord("o"): -math.inf, ord("x"): 1e30}, "min_new_tokens": 9}
    for penalty in (1e-3, 1.0):
        for temperature in (0, 1):
            options = {"repetition_penalty": penalty, "temperature": temperature}
            result = drafting.generate("ox", choices=["no"], **bans, **options)
            assert (result.text, result.finish_reason) == ("no", "stop")


def test_an_answer_that_is_cut_off_says_so(drafting):
    result = drafting.generate("Hi", json_schema=SCHEMA, max_new_tokens=5)
    assert (result.text, result.finish_reason) == ('{"kin', "length")


def test_a_preempted_request_goes_on(drafting, expected):
    drafting.add_request(REQUESTS[6])
    pieces = [piece for _ in range(3) for piece in drafting.step()]
    drafting.with_core(lambda core: core.reset())
    while drafting.has_unfinished_requests():
        pieces += drafting.step()
    assert pieces[-1].result.token_ids == expected[6].token_ids


def test_a_grammar_that_outgrows_a_limit_fails_alone(drafting, expected, monkeypatch):
    monkeypatch.setitem(compiler._LIMITS, "max_items_in_row", 12)
    ambiguous = 'start: many "!"~50\nmany: "a" | many many'
    failing = Request("Hi", grammar=ambiguous, logit_bias={ord("a"): 100})
    failed, other = drafting.generate([failing, REQUESTS[5]])
    assert failed.finish_reason == "error"
    assert "The grammar failed" in failed.error
    assert other.token_ids == expected[5].token_ids


def test_a_requests_constraint_replaces_the_calls(drafting):
    results = drafting.generate(["a", Request("b", choices=["no"])], regex="ok")
    assert [result.text for result in results] == ["ok", "no"]


def test_properties_without_a_type_get_an_object(drafting):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    bias = {ord('"'): 50}  # which would begin a bare string
    assert drafting.generate("Hi", json_schema=schema, logit_bias=bias).text == '{"a": 1}'


@pytest.mark.parametrize("digit", "09")
@pytest.mark.parametrize(
    ("low", "high"), [(2**60 + 1, 2**60 + 1023), (-(2**63), 2**63 - 1), (-(2**60) - 999, -(2**60))]
)
def test_large_bounds_hold(drafting, low, high, digit):
    schema = {"type": "integer", "minimum": low, "maximum": high}
    result = drafting.generate("Hi", json_schema=schema, logit_bias={ord(digit): 50})
    assert low <= int(result.text) <= high


def test_a_pydantic_class(drafting):
    class Label(pydantic.BaseModel):
        spam: bool

    text = drafting.generate("Hi", json_schema=Label).text
    assert text == json.dumps(Label.model_validate_json(text).model_dump())


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tokenizer_spells_a_choice(tmp_path, kind):
    write_checkpoint(tmp_path, vocab_size=400, eos_token_id=2)
    ours, _ = both_tokenizers(tmp_path, kind)
    constraint = constraint_of(Engine(tmp_path, drafter=None), choices=[" the Yes é"])
    answer = []
    while True:
        bits = np.unpackbits(constraint.mask_after(answer, ()).view(np.uint8), bitorder="little")
        token = int(np.flatnonzero(bits)[-1])
        if token in constraint.stop_ids:
            break
        answer.append(token)
    assert b"".join(map(ours.token_bytes, answer)).decode() == " the Yes é"


@pytest.mark.long
def test_the_sweep_of_schemas_runs(tiny, tmp_path, monkeypatch, capsys, few_programs):
    for name, schema in {"good": SCHEMA, "refused": {"not": {"type": "null"}}}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(schema))
    monkeypatch.setattr(sys, "argv", ["check", str(tmp_path), "--model", str(tiny)])
    script = Path(__file__).parents[3] / "scripts/check_schemas.py"
    assert runpy.run_path(str(script))["main"]() == 0
    assert json.loads(capsys.readouterr().out)["answers that ended with 'stop'"] == 2


def test_a_long_chain_of_references_overflows_no_stack(alone):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(5000)}
    schema = {"$ref": "#/$defs/d0", "$defs": links | {"d5000": {"const": 7}}}
    assert alone.generate("Hi", json_schema=schema).text == "7"


def nested(depth):
    return {} if depth == 0 else {"items": nested(depth - 1)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "thing"}}, "json_schema is invalid"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema is invalid"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "invalid"),
        ({"json_schema": nested(300)}, "json_schema is"),
        ({"json_schema": "[" * 100_000}, "not valid JSON"),
        ({"json_schema": [1]}, "must be a dictionary"),
        ({"json_schema": {"name": "a", "strict": True, "schema": SCHEMA}}, "would allow any JSON"),
        ({"json_schema": {"name": "string", "minutes": "integer"}}, "would allow any JSON"),
        ({"json_schema": {"properties": {"id": {"enum": [1, 2**53 + 1]}}}}, "would be rounded"),
        ({"json_schema": {"const": {"maximum": -(2**60) - 1}}}, "would be rounded"),
        ({"json_schema": {"type": "integer", "maximum": 10**400}}, "json_schema is invalid"),
        ({"json_schema": pydantic.create_model("A", f=(Callable, ...))}, "has no JSON schema"),
        ({"regex": "(a"}, "regex is invalid"),
        ({"regex": "\ud800"}, "regex is invalid"),
        ({"regex": "a" * 500_001}, "the limit is 500,000"),
        ({"grammar": "start: missing"}, "grammar is invalid"),
        ({"grammar": "a ::= b\n" * 1001}, "1,001 rules"),
        ({"choices": "yes"}, "must be a list"),
        ({"choices": []}, "must be a list"),
        ({"choices": ["a"], "regex": "a"}, "cannot go together"),
        ({"choices": ["a"], "ignore_eos": True}, "ignore_eos"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": 3}, "tool_choice must be"),
        ({"continue_final_message": True}, "Only a chat"),
    ],
)
def test_a_bad_constraint_is_refused_before_anything_runs(alone, no_compilation, options, message):
    with pytest.raises(SpecjaxError, match=message):
        alone.generate("Hi", **options)
