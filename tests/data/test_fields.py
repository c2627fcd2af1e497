"""A field is a prompt, an option or data, and is never taken for the wrong one in silence."""

import json

import pytest

from specjax import SpecjaxError
from specjax.data.fields import FieldRules
from specjax.data.rows import Cells

RULES = FieldRules()
SYSTEM = {"role": "system", "content": "Answer in French."}
CHAT = [SYSTEM, {"role": "user", "content": "It's a river."}]
FUNCTION = {"name": "tide", "parameters": {}}


@pytest.mark.parametrize("cell", [json.dumps(CHAT), str(CHAT)], ids=["JSON", "pandas"])
def test_a_messages_cell_is_a_conversation(cell):
    assert RULES.read(Cells(Messages=cell)).turns == [CHAT]
    assert RULES.read({"messages": cell}).turns == [CHAT]
    assert RULES.read(Cells(prompt=cell)).turns == [CHAT]
    assert RULES.read(Cells(prompt='["a", "b"]')).turns == ['["a", "b"]']


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (Cells(messages=json.dumps(CHAT)[:40]), "must be a list of messages"),
        (Cells(messages="Hi"), "must be a list of messages"),
        ({"conversations": [1, 2]}, "must be a list of messages"),
        (Cells(turns="['One' 'Two']"), "must be a list of texts"),
        (["One", "Two"], "Give it as 'turns'"),
        ([{"prompt": "One"}], "--format json"),
        ({"prompt": "Hi", "messages": CHAT}, "both 'prompt' and 'messages'"),
        ({"prompt": "Hi", "response_format": {}}, "response_format must have"),
        ({"prompt": "Hi", "add_generation_prompt": False}, "is not supported"),
        ({"prompt": "Hi", "parameters": {"temperature": 1}}, "'parameters' holds options"),
        ({"prompt": "Hi", "max_tokens": 1, "max_new_tokens": 2}, "different values"),
        (Cells(prompt="Hi", max_tokens="1.000"), "must be an integer"),
        ({"prompt": "Hi", "tools": "a saw"}, "--data-fields 'tools'"),
        ({"prompt": "Hi", "extra_body": {"numBeams": 4}}, "'extra_body' holds options"),
        ({"prompt": "Hi", "system": "Be brief", "chat": False}, "Only a chat"),
        ({"prompt": [1], "system": "Be brief"}, "Token ids"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_row_that_cannot_be_honoured_fails(row, message):
    with pytest.raises(SpecjaxError, match=message):
        RULES.read(row)


def test_data_is_left_alone():
    assert RULES.read(Cells(prompt="Hi", num_beams="1", response_format='{"type": "text"}')) == (
        ["Hi"],
        {},
    )
    row = {"prompt": "Hi", "turns": 3, "parameters": "7B", "choices": ["a"], "text": "x"}
    assert RULES.read(row) == (["Hi"], {})
    rules = FieldRules.of(None, ["prompt", "temperature", "best_of"])
    assert rules.read({"prompt": "x", "messages": CHAT, "temperature": 19, "best_of": 3}) == (
        [CHAT],
        {},
    )


def test_options_as_people_write_them():
    assert RULES.read({"prompt": "Hi", "maxTokens": 2}).options == {"max_new_tokens": 2}
    cells = {
        "Prompt": " Hi",
        "Max Tokens": "3.0",
        "Top-P": " 0,5",
        "stop": "['a', ' b']",
        "seed": "",
    }
    assert RULES.doubtful(Cells(cells)) == []
    assert RULES.read(Cells(cells)) == (
        [" Hi"],
        {"max_new_tokens": 3, "top_p": 0.5, "stop": ("a", " b")},
    )


def test_which_fields_are_doubtful():
    assert RULES.doubtful(Cells(system="Linux")) == ["system"]
    row = {"n": "2", "N": "2", "Temperature": "19", "Stop": "Oval", "stop": "x", "Seed": ""}
    assert RULES.doubtful(Cells(row)) == ["n", "N", "Temperature", "Stop"]
    assert RULES.doubtful(row) == ["N", "Temperature", "Stop"]
    assert FieldRules.of(["Temperature"], ["N", "Stop"]).doubtful(row) == []
    for names in [(["id"], None), (["n"], ["n"]), ([1], None)]:
        with pytest.raises(SpecjaxError, match="option_fields"):
            FieldRules.of(*names)


def test_a_system_prompt_reaches_the_model():
    text = SYSTEM["content"]
    assert RULES.read({"system": text, "prompt": CHAT[1]["content"]}).turns == [CHAT]
    assert RULES.read(Cells({"System Prompt": text, "messages": str(CHAT[1:])})).turns == [CHAT]
    assert RULES.read({"system": text, "messages": CHAT}).turns == [CHAT]
    assert RULES.read({"system": "", "prompt": "Hi"}).turns == ["Hi"]


def test_sharegpt_with_tools():
    call = {"name": "tide", "arguments": {"port": "Oban"}}
    said = {"human": "Tide?", "function_call": json.dumps(call), "observation": "2 m", "gpt": "Low"}
    conversation = [{"from": role, "value": value} for role, value in said.items()]
    (messages,), options = RULES.read(
        {"conversations": conversation, "tools": json.dumps([FUNCTION])}
    )
    assert messages == [
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "2 m"},
        {"role": "assistant", "content": "Low"},
    ]
    assert options == {"tools": ({"type": "function", "function": FUNCTION},)}
