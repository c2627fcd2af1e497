"""Calls and reasoning in each family's format. The published templates are those that TRL ships."""

import importlib.util
import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from specjax import Engine, SpecjaxError
from specjax.engine.outputs.request_state import SequenceOutput
from specjax.engine.structured import formats
from specjax.engine.structured.constraint import allows
from specjax.engine.structured.streaming import PartStream
from tests.support.checkpoints import EOS, edit_json, write_checkpoint

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"type": "string", "enum": ["C", "F"]},
    },
    "required": ["days"],
}
TOOLS = [{"name": "weather", "parameters": PARAMETERS}, {"name": "weather_now"}]
ARGUMENTS = {"city": "7", "days": 3, "unit": "C"}
CALL = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CHAT = [{"role": "user", "content": "Hi"}]
HERMES_CALL = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"
CONTROL_TOKENS = """
    <think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>
    <|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|channel|> <|message|> <|constrain|>
    <|start|> <|end|> [TOOL_CALLS] [ARGS] [THINK] [/THINK] <function_calls> </function_calls>
""".split()  # noqa: SIM905
CONTROL_TOKENS += [*formats._DEEPSEEK_CALL, *formats._DEEPSEEK_CALLS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"vocab_size": 320, "max_position_embeddings": 8192}
    folder = write_checkpoint(tmp_path_factory.mktemp("tools"), **sizes)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def idle(model):
    """It never runs: the tests write the answers."""
    return Engine(model, drafter=None)


def template_with(*marks, ending=""):
    return "{# " + " ".join(marks) + " #}{{ tools | tojson }}{{ messages[0].content }}" + ending


def prepare(engine, template, chat=CHAT, **options):
    options = {"chat_template": template, "tools": TOOLS, "max_new_tokens": 999} | options
    return engine.prepare(chat, options, "a test")[0][0]


class Stream:
    """Gives a request its tokens, and checks that the parts of a stream add up to its result."""

    def __init__(self, request):
        self.request = request
        self.parts = []
        self._stream = PartStream(request.parser)
        self._num_tokens = 0

    def add(self, token):
        request = self.request
        request.advance(SequenceOutput([token], 0, []), 0.0)
        if not request.result:
            text = request.take_piece().text
            end = request.detokenizer.num_taken_tokens
            self.parts.append(self._stream.advance(request.tokens[self._num_tokens : end], text))
            self._num_tokens = end

    def checked_result(self):
        result = self.request.result
        reasoning, content = map(
            "".join, zip(*self.parts, self._stream.finish(result), strict=True)
        )
        assert (reasoning, content) == (result.reasoning or "", result.content)
        return result


def answer(engine, request, text, ends=True):
    """Gives the request this answer, which its grammar must allow, if it has one."""
    tokenizer = engine.input_processor.encoder.needs_tokenizer("a test")
    tokens = tokenizer.encode(text, False) if isinstance(text, str) else text
    stream = Stream(request)
    for token in [*tokens, *[EOS] * ends]:
        if request.constraint:
            assert allows(request.constraint.mask_after(request.tokens, ()), token), request.tokens
        stream.add(token)
    if not request.result:
        request.finish("length")
    return stream.checked_result()


def wander(request, seed):
    """A random answer of the grammar, which favours the tokens that end a text."""
    random = np.random.default_rng(seed)
    stream = Stream(request)
    while not request.result:
        mask = request.constraint.mask_after(request.tokens, ())
        tokens = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        weights = np.where(np.isin(tokens, [*b'"', EOS]) | (tokens > 255), 20.0, 1.0)
        tail = bytes(token % 256 for token in request.tokens[-12:])
        for length, token in enumerate(b"\n</parameter>"):
            if tail.endswith(b"\n</parameter>"[:length]):
                weights[tokens == token] *= 2000 if length else 20
        token = random.choice(tokens, p=weights / weights.sum())
        stream.add(int(token))
    return stream.checked_result()


@pytest.mark.parametrize("marks", [(), *(marks for marks, _ in formats._CALL_FORMATS)], ids=str)
def test_whatever_a_required_call_becomes_is_read_as_valid_calls(idle, marks):
    names = set()
    for seed in range(8):
        choice = TOOLS[seed]["name"] if seed < 2 else "required"
        result = wander(prepare(idle, template_with(*marks), tool_choice=choice), seed)
        assert (result.finish_reason, result.content) == ("stop", "")
        assert len(result.tool_calls) == 1 if seed < 2 else result.tool_calls
        for call in result.tool_calls:
            name, arguments = call["function"].values()
            names.add(name)
            schema = PARAMETERS if name == "weather" else {"maxProperties": 0}
            jsonschema.validate(arguments, schema | {"additionalProperties": False})
    assert names == {"weather", "weather_now"}


@pytest.mark.torch
@pytest.mark.parametrize(
    "name",
    [
        *("qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_coder", "qwen3_5_think", "llama3_1"),
        *("gemma4", "gptoss", "mistral_medium_3_5", "glm4moe", "glm4_7", "glm5", "olmo3_instruct"),
    ],
)
def test_a_call_as_a_published_template_writes_it(idle, name):
    trl = Path(importlib.util.find_spec("trl").origin).parent
    template = next(trl.rglob(f"{name}.jinja")).read_text("utf-8")
    tools = [{"description": "Tells it", **TOOLS[0]}]
    thought = dict.fromkeys(("reasoning_content", "thinking"), "Let me see")
    calls = [CALL | {"id": "abcdefghi"}] * (1 if name in ("llama3_1", "gptoss") else 2)
    message = {"role": "assistant", "content": "", "tool_calls": calls, **thought}
    tokenizer = idle.input_processor.encoder.needs_tokenizer("a test")
    prompt = tokenizer.decode(prepare(idle, template, tools=tools).prompt)
    variables = {"tools": [{"type": "function", "function": tools[0]}]}
    whole = tokenizer.render_chat(template, [*CHAT, message], variables)
    text = whole.rpartition("Hi")[2].removeprefix(prompt.rpartition("Hi")[2])
    for end in ("<|im_end|>", "<|eot_id|>", "<|tool_response>", "<|call|>", "</s>"):
        text = text.partition(end)[0]

    # gpt-oss itself puts the recipient after the channel, and its template puts it before.
    for choice in ["auto"] if name == "gptoss" else ["auto", "required"]:
        request = prepare(idle, template, tools=tools, tool_choice=choice)
        result = answer(idle, request, text.lstrip("\n"))
        assert (result.content, result.tool_calls) == ("", [CALL] * len(calls))
        assert result.reasoning == ("Let me see" if "Let me see" in text else None)


def test_text_is_the_whole_answer_and_the_parts_are_beside_it(idle):
    text = f"<think>\nHm.\n</think>\n\nOne moment.\n{HERMES_CALL}\n{HERMES_CALL}"
    request = prepare(idle, template_with("<tool_call>", "<think>"), skip_special_tokens=False)
    result = answer(idle, request, text)
    assert (result.text, result.reasoning, result.content) == (text, "Hm.", "One moment.")
    assert result.tool_calls == [CALL, CALL]


@pytest.mark.parametrize("marks", [(), *(marks for marks, _ in formats._CALL_FORMATS)], ids=str)
@settings(max_examples=40)
@given(data=st.data(), has_tools=st.booleans(), stop=st.sampled_from([None, "a b"]))
def test_any_answer_streams_as_it_parses(idle, marks, data, has_tools, stop):
    template = template_with("<think>", *marks) if has_tools else "{# <think> #}{{ messages }}"
    calls = formats.call_format_of(template)
    reasoning = formats.reasoning_format_of(template)
    call = (
        f"{calls.before.replace('NAME', 'weather_now')}{'' if calls.pairs else '{}'}{calls.after}"
    )
    words = [" ", "\n", "a", "b", "é", "{", "<s>", call, call[:-3], calls.start, calls.end]
    words += [reasoning.open, reasoning.close, reasoning.answer_header]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=8)))
    request = prepare(idle, template, tools=TOOLS * has_tools, stop=stop)
    stream = Stream(request)
    for token in [*idle.input_processor.encoder.encode_text(text, False), EOS]:
        if not request.result:
            stream.add(token)
    stream.checked_result()


def test_reasoning_and_content_stream_before_the_end(idle):
    stream = Stream(prepare(idle, template_with("<tool_call>", "<think>")))
    text = f"<think>\nHm.\n</think>\n\nOne moment.\n{HERMES_CALL}"
    for token in idle.input_processor.encoder.encode_text(text, False):
        stream.add(token)
    assert ["".join(parts) for parts in zip(*stream.parts, strict=True)] == ["Hm.", "One moment."]


def test_text_that_spells_a_marker_stays_text(idle):
    text = f"<think>a</think>{HERMES_CALL}"
    request = prepare(idle, template_with("<tool_call>", "<think>"))
    result = answer(idle, request, list(text.encode()))
    assert (result.content, result.reasoning, result.tool_calls) == (text, None, [])


@pytest.mark.parametrize(
    ("marks", "text"),
    [
        (["<tool_call>"], '<tool_call>\n{"name": "weather", "arguments": {"da'),
        (["<tool_call>"], "<tool_call>[1]</tool_call> and more"),
        (["<tool_call>", "<function="], "<tool_call>\n<function=weather>\n<parameter=days>\n3"),
        ([], '{"name": "Ann", "arguments": {}}'),
    ],
)
def test_a_call_that_is_cut_off_or_malformed_is_no_call(idle, marks, text):
    result = answer(idle, prepare(idle, template_with(*marks)), text, ends=False)
    assert result.tool_calls == []
    assert result.content == text


@pytest.mark.parametrize("text", [" yes\n", "a <think>b</think> c", "</s>\x7f"])
def test_the_content_of_a_constrained_answer_is_exactly_its_text(idle, plain, text):
    """`plain` has no token for `<think>`."""
    for engine in (idle, plain):
        request = prepare(engine, template_with("<think>"), tools=[], choices=[text])
        assert answer(engine, request, list(text.encode())).content == text


def test_a_stop_string_ends_the_parts_too(idle):
    request = prepare(idle, template_with("<think>", ending="<think>"), stop="b!")
    result = answer(idle, request, "so</think>ab!", ends=False)
    assert (result.reasoning, result.content, result.finish_reason) == ("so", "a", "stop")


def test_a_prompt_that_has_closed_the_reasoning_starts_the_grammar_at_once(idle):
    opener = CONTROL_TOKENS.index("<think>") + 259
    for ending, may_open in (("", True), ("<think>\n\n</think>\n\n", False)):
        request = prepare(idle, template_with("<think>", ending=ending), tools=[], choices=["a"])
        assert allows(request.constraint.mask_after([], ()), opener) == may_open


def test_with_a_schema_and_tools_the_model_chooses(idle):
    options = {"json_schema": {"type": "object"}}
    for marks, call in ((["<tool_call>"], HERMES_CALL), ([], json.dumps(CALL["function"]))):
        template = template_with(*marks)
        assert answer(idle, prepare(idle, template, **options), call).tool_calls == [CALL]
        assert answer(idle, prepare(idle, template, **options), '{"a": 1}').content == '{"a": 1}'


def test_a_schema_that_a_format_cannot_hold_is_enforced_as_plain_json(idle):
    code = {"type": "string", "pattern": "^[A-Z]{3}$"}
    tools = [{"name": "fly", "parameters": {"properties": {"to": code}, "required": ["to"]}}]
    template = template_with("<tool_call>", "<function=")
    result = wander(prepare(idle, template, tools=tools, tool_choice="required"), 0)
    assert json.loads(result.text) == result.tool_calls[0]["function"]


def test_tool_choice_none_reads_no_calls(idle):
    request = prepare(idle, template_with("<tool_call>"), tool_choice="none")
    assert answer(idle, request, HERMES_CALL).tool_calls == []


def test_a_checkpoints_own_response_template_reads_an_unknown_format(tmp_path):
    call = {"open": "[[", "close": "]]", "content": "json", "repeats": True}
    own = {"start_anchor": "Hi", "fields": {"content": {}, "tool_calls": call}}
    settings = {"response_template": own, "chat_template": template_with()}
    folder = write_checkpoint(tmp_path, max_position_embeddings=2048)
    edit_json(folder / "tokenizer_config.json", **settings)
    engine = Engine(folder, drafter=None)
    result = answer(engine, prepare(engine, None), f"Wait. [[{json.dumps(CALL['function'])}]]")
    assert (result.content, result.tool_calls) == ("Wait.", [CALL])


def test_a_choice_must_name_a_tool(idle):
    with pytest.raises(SpecjaxError, match="the tools are weather, weather_now"):
        prepare(idle, template_with(), tool_choice={"type": "function", "function": {"name": "x"}})
