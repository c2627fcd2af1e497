"""OpenAI's batch format."""

import itertools

import pytest

import specjax
from specjax import SpecjaxError
from specjax.checkpoints.hf_config import HFConfig
from specjax.jobs.batch.openai_rows import read_request
from specjax.openai_format.requests import default_temperature
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import read_output, write_rows
from tests.support.passes import one_bucket
from tests.support.tokenizers import both_tokenizers

CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def request(name="a", **body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **body}}


def choices(row):
    return row["response"]["body"]["choices"]


@pytest.mark.torch
def test_openais_own_types_read_the_answers(answer):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    rows = [request(messages=CHAT, logprobs=True, top_logprobs=2), request(prompt="Hi", logprobs=2)]
    for kind, row in zip((ChatCompletion, Completion), answer(rows), strict=True):
        assert len(kind.model_validate(row["response"]["body"]).choices) == 1


def test_openai_requests(answer, plain):
    with_tools = "{{ tools[0].function.name }}{{ messages[0].content }}"
    rows = answer(
        [
            request("a", messages=CHAT, max_completion_tokens=4, n=2),
            request("b", prompt="Hi", logprobs=1),
            request("c", messages=CHAT, tools=TOOLS),
            request("d", messages=CHAT, tools=TOOLS, chat_template=with_tools),
        ],
        temperature=0,
    )
    assert [row["custom_id"] for row in rows] == ["a", "b", "c", "d"]
    expected = plain.generate(CHAT, max_new_tokens=4)
    assert [choice["message"]["content"] for choice in choices(rows[0])] == [expected.text] * 2
    assert (
        rows[0]["response"]["body"]["usage"]["total_tokens"] == len(expected.prompt_token_ids) + 8
    )
    assert choices(rows[1])[0]["text"] == plain.generate("Hi", max_new_tokens=6).text
    assert rows[2]["response"] is None
    assert "line 3: The chat template leaves out the tool" in rows[2]["error"]["message"]
    assert (
        choices(rows[3])[0]["token_ids"]
        == plain.generate(list(b"tideHi"), max_new_tokens=6).token_ids
    )


def test_a_plain_row_that_fails_among_requests_keeps_its_fields(answer):
    failed, _ = answer([{"id": "mine", "prompt": None}, request(prompt="a")])
    assert (failed["id"], type(failed["error"])) == ("mine", str)


def test_parameters_that_cannot_change_the_answer_are_accepted():
    harmless = {"safety_identifier": "u", "prompt_cache_key": "k", "modalities": ["text"]}
    neutral = {"seed": -1, "parallel_tool_calls": False, "audio": None}
    assert read_request(request(messages=CHAT, **harmless, **neutral))[:2] == (
        [CHAT],
        {"chat": True},
    )
    assert read_request(request(prompt=["Hi"], seed=-2, echo=False))[:2] == (
        ["Hi"],
        {"chat": False, "seed": 2**64 - 2},
    )


@pytest.mark.parametrize(
    "body",
    [
        {"add_generation_prompt": False},
        {"add_special_tokens": False},
        {"length_penalty": 0},
        {"truncate_prompt_tokens": 0},
        {"response_format": {"type": "yaml"}},
        {"reasoning_effort": "low"},
        {"top_logprobs": 2},
        {"prompt": "Ho"},
        {"chat": False},
        {"regex": "a", "choices": ["b"]},
        {"regex": "a", "response_format": {"type": "json_object"}},
        {"tool_choice": {"type": "allowed_tools"}, "tools": TOOLS},
        {"parallel_tool_calls": False, "tools": TOOLS},
    ],
    ids=lambda body: next(iter(body)),
)
def test_any_other_fails_its_row_whatever_its_value(body):
    with pytest.raises(SpecjaxError, match=next(iter(body))):
        read_request(request(messages=CHAT, **body))


def test_without_a_temperature_a_request_gets_the_jobs_the_checkpoints_or_1(answer, plain):
    for job, used in [
        ({}, 1),
        ({"temperature": 0.5}, 0.5),
        ({"generation_config": {"do_sample": False}}, 0),
    ]:
        (row,) = answer([request(prompt="Hi", seed=4)], **job)
        expected = plain.generate("Hi", seed=4, temperature=used, max_new_tokens=6)
        assert choices(row)[0]["token_ids"] == expected.token_ids
    stated = [{"do_sample": True, "temperature": 0.6}, {"temperature": 0.6}, {"do_sample": True}]
    assert [default_temperature(HFConfig(each, "")) for each in stated] == [0.6, 0.6, 1]


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_log_probabilities_join_into_the_text_and_never_collide(tmp_path, kind):
    _, tokenizer = both_tokenizers(tmp_path, kind)
    saved = {path: path.read_bytes() for path in tmp_path.iterdir()}
    write_checkpoint(tmp_path, vocab_size=len(tokenizer), eos_token_id=2)
    (tmp_path / "tokenizer.json").unlink()
    for path, data in saved.items():
        path.write_bytes(data)
    # Random weights give parts of characters, and the bias gives spaces and special tokens.
    likely = dict.fromkeys([*tokenizer.encode("Yes the é", add_special_tokens=False), 1], 4)
    common = {"max_tokens": 20, "n": 8, "logit_bias": likely, "stop": [" é", "the "], "seed": 0}
    rows = [
        request(messages=CHAT, logprobs=True, top_logprobs=99, **common),
        request(prompt="Hi", logprobs=99, **common),
        {"prompt": "Hi", "chat": False, "logprobs": 99, "temperature": 1, **common},
    ]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    specjax.batch(
        tmp_path, source, output, drafter=None, max_num_seqs=4, platform=one_bucket("cpu")
    )
    chat, text, own = read_output(output)

    for choice in choices(chat):
        steps, content = choice["logprobs"]["content"], choice["message"]["content"]
        assert "".join(step["token"] for step in steps) == content
        data = bytes(itertools.chain.from_iterable(step["bytes"] for step in steps))
        assert data.decode(errors="replace") == content
        assert all(len({each["token"] for each in step["top_logprobs"]}) == 99 for step in steps)
    assert {choice["finish_reason"] for choice in choices(text)} == {"stop", "length"}
    for choice, expected in zip(choices(text), own["answers"], strict=True):
        scores = choice["logprobs"]
        assert "".join(scores["tokens"]) == choice["text"]
        for place, step in enumerate(expected["logprobs"]):
            name, top = scores["tokens"][place], scores["top_logprobs"][place]
            assert list(top.values()) == list(step["top"].values())
            assert top.get(name, step["logprob"]) == step["logprob"]
            assert choice["text"].startswith(name, scores["text_offset"][place])
