"""OpenAI's own client gets what `generate` gives, whole or streamed."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax import Engine
from tests.support.checkpoints import EOS
from tests.support.parse import noise, write_parse
from tests.support.passes import one_bucket, random_text
from tests.support.servers import CHAT, serving
from tests.support.updates import compilations

LEVEL = {"type": "object", "properties": {"m": {"enum": [1, 2]}}, "required": ["m"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": LEVEL}}]


def test_each_of_many_clients_gets_the_tokens_of_generate(server, plain):
    def ask(seed):
        response = server.openai.chat.completions.create(
            model="tiny", messages=CHAT, seed=seed, n=2, max_completion_tokens=20 + seed, top_p=0.9
        )
        return [(each.token_ids, each.message.content) for each in response.choices], response.usage

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, range(8)))
    for seed, (choices, usage) in enumerate(answers):
        options = {"seed": seed, "n": 2, "max_new_tokens": 20 + seed, "top_p": 0.9}
        expected = plain.generate(CHAT, temperature=1, **options)
        assert choices == [(result.token_ids, result.text) for result in expected]
        assert usage.prompt_tokens == len(expected[0].prompt_token_ids)
        assert usage.completion_tokens == sum(len(result.token_ids) for result in expected)


def test_a_list_of_prompts_and_a_seed_that_replays(server, plain):
    prompts = ["Hi", [1, 2, 3]]
    choices = server.post(prompt=prompts, n=2, max_tokens=9).json()["choices"]
    expected = plain.generate(
        prompts, n=2, max_new_tokens=9, temperature=1, seed=choices[0]["seed"]
    )
    assert [(each["index"], each["text"]) for each in choices] == [
        (index, result.text) for index, result in enumerate(expected)
    ]


def test_what_other_servers_clients_send(server):
    history = [*CHAT, {"role": "assistant", "content": None}, *CHAT]
    begun = [*CHAT, {"role": "assistant", "content": "So"}]
    named = {"tools": TOOLS, "tool_choice": TOOLS[0], "parallel_tool_calls": False}
    for body in [
        {"messages": history, "stop": "", "top_p": 0, "return_token_ids": True},
        {"messages": begun, "continue_final_message": True, "add_generation_prompt": False},
        {"messages": CHAT, **named},
        {"prompt": "Hi", "add_special_tokens": True, "cache_prompt": True, "n": 1.0},
    ]:
        assert server.post(**body, max_tokens=1).json().get("error") is None
    assert server.openai.models.retrieve("tiny").id == "tiny"


def joined(first, second):
    """As clients add a chunk to those before."""
    if isinstance(first, dict):
        return first | {key: joined(first.get(key), value) for key, value in second.items()}
    return first + second if isinstance(first, str | list) else second


@settings(max_examples=30)
@given(
    prompt=st.sampled_from(
        [
            {"messages": CHAT},
            {"messages": CHAT, "logprobs": True, "top_logprobs": 3},
            {"messages": CHAT, "chat_template_kwargs": {"opening": "<think>"}},
            {"prompt": "é Hi", "echo": True, "logprobs": 2},
            {"prompt": [[195], [5, 6]], "echo": True, "logprobs": 0},
            {"prompt": "Hi"},
        ]
    ),
    stop=st.sampled_from([None, "abé", ["b a", "éé"]]),
    seed=st.integers(0, 99),
)
def test_a_streams_chunks_add_up_to_the_whole(server, prompt, stop, seed):
    likely = dict.fromkeys([*"ab é".encode()], 7) | {EOS: 4, EOS + 1: 5}
    body = prompt | {"stop": stop, "seed": seed, "n": 2, "max_tokens": 30, "logit_bias": likely}
    whole = server.post(**body).json()
    *chunks, last = server.events(**body, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert len({chunk["id"] for chunk in (*chunks, last)}) == 1
    choices = {}
    for (choice,) in (chunk["choices"] for chunk in chunks):
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
        assert not choices.get(choice["index"], {}).get("finish_reason")
        choices[choice["index"]] = joined(choices.get(choice["index"]), choice)
    assert [choices[index] for index in sorted(choices)] == whole["choices"]


def test_an_echo_has_the_prompts_logprobs_and_one_new_token(server, plain):
    """As lm-evaluation-harness asks, even where that token is a stop token."""
    prompt = random_text(70)
    expected = plain.generate(prompt, prompt_logprobs=1, max_new_tokens=0).prompt_logprobs
    for _ in range(2):  # the second time, the prompt is in the prefix cache
        response = server.openai.completions.create(
            model="tiny", prompt=[prompt], echo=True, logprobs=1, max_tokens=1, logit_bias={EOS: 99}
        )
        (choice,) = response.choices
        scores = choice.logprobs
        assert scores.token_logprobs[:-1] == [None, *(entry.logprob for entry in expected[1:])]
        assert [list(top.values()) for top in scores.top_logprobs[1:-1]] == [
            list(entry.top.values()) for entry in expected[1:]
        ]
        assert "".join(scores.tokens) == choice.text == bytes(prompt).decode(errors="replace")

    (choice,) = server.post(prompt="Hé", echo=True, logprobs=0, max_tokens=0).json()["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("Hé", ["", "H", "", "é"])
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 1]


def test_tools_and_schemas_and_nothing_compiles(server):
    class Tide(pydantic.BaseModel):
        high: bool

    chat = server.openai.chat.completions
    no_reasoning = {ord("<"): -99, EOS: 99}
    asked = {"model": "tiny", "messages": CHAT, "seed": 0, "logit_bias": no_reasoning}
    with compilations() as events:
        (choice,) = chat.create(**asked, tools=TOOLS, tool_choice="required").choices
        with chat.stream(**asked, tools=TOOLS, tool_choice="required") as stream:
            (streamed,) = stream.get_final_completion().choices
        (call,) = choice.message.tool_calls
        history = [*CHAT, {"role": "tool", "tool_call_id": call.id, "content": "2"}]
        chat.create(model="tiny", messages=history, max_tokens=2, logprobs=True, top_logprobs=20)
        parsed = chat.parse(**asked, response_format=Tide).choices[0].message.parsed
        server.post(prompt="Hi" * 99, echo=True, logprobs=1, max_tokens=1).raise_for_status()
    assert events == []
    assert isinstance(parsed, Tide)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), LEVEL)
    assert streamed.finish_reason == "tool_calls"
    assert streamed.message.tool_calls[0].function.arguments == call.function.arguments


def test_reasoning_streams_before_the_answer_ends(server):
    opening = {"opening": "<think>"}
    chunks = server.events(messages=CHAT, chat_template_kwargs=opening, max_tokens=20, seed=1)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert sum(bool(delta.get("reasoning")) for delta in deltas) > 3
    assert all(delta.get("reasoning") == delta.get("reasoning_content") for delta in deltas)


def test_metrics_count_what_was_done(server):
    names = "prompt_tokens", "generation_tokens", "spec_decode_num_drafts"
    names += "spec_decode_num_accepted_tokens", "spec_decode_num_accepted_tokens_per_pos"

    def counts():
        return [server.metric(f"{name}_total", model_name="tiny") for name in names]

    body = {"prompt": "Count", "max_tokens": 30, "temperature": 0, "ignore_eos": True}
    server.post(**body)
    before = counts()
    chunks = server.events(**body, stream_options={"continuous_usage_stats": True})
    prompt, tokens, rounds, accepted, by_depth = (
        b - a for a, b in zip(before, counts(), strict=True)
    )
    assert (prompt, tokens, rounds) == (6, chunks[-1]["usage"]["completion_tokens"], len(chunks))
    assert 10 < accepted == by_depth
    assert 30 <= rounds + accepted <= 31
    assert server.metric("time_to_first_token_seconds_count") > 0
    assert [model.id for model in server.openai.models.list()] == ["tiny"]


@pytest.mark.long
def test_an_image_in_a_message(tmp_path):
    engine = Engine(write_parse(tmp_path), drafter=None, max_num_seqs=1, platform=one_bucket("cpu"))
    image = noise(60, 20)
    expected = engine.generate("", images=image, max_new_tokens=9).text
    image.save(file := io.BytesIO(), "PNG")
    with serving(engine) as server:
        for data, status in ((b"no image", 400), (file.getvalue(), 200)):
            url = "data:image/png;base64," + base64.b64encode(data).decode()
            message = {
                "role": "user",
                "content": [{"type": "image_url", "image_url": {"url": url}}],
            }
            response = server.post(messages=[message], max_tokens=9, temperature=0)
            assert response.status_code == status
    assert response.json()["choices"][0]["message"]["content"] == expected


@pytest.mark.torch
def test_the_harness_scores_it_as_its_own_model(tiny, plain):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    pairs = [("What is 2 and 4?", " six"), ("Say", " one, two")]
    scored = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    asked = [Instance("generate_until", {}, ("Hi", {"until": ["e"], "max_gen_toks": 9}), 0)]
    shared = {"batch_size": 2, "add_bos_token": True}
    theirs = HFLM(str(tiny), device="cpu", dtype="float32", **shared)
    with serving(plain) as server:
        ours = LocalCompletionsAPI(f"{server.url}/v1/completions", model=str(tiny), **shared)
        for own, other in zip(
            ours.loglikelihood(scored), theirs.loglikelihood(scored), strict=True
        ):
            assert own == pytest.approx(other, abs=1e-3)
        assert ours.generate_until(asked) == theirs.generate_until(asked)
