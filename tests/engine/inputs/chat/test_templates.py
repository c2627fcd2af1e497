"""Every part of a conversation reaches the model, or the request fails."""

import importlib.metadata
import json

import pytest

from specjax import SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.engine.inputs.chat.template import ChatEncoder
from specjax.engine.inputs.options import Options, check_options

HI = {"role": "user", "content": "Hi"}
RESULT = {"role": "tool", "tool_call_id": "call12345", "content": "2.1 m"}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TOOL = {
    "type": "function",
    "function": {"name": "tide", "description": "Tides", "parameters": PARAMETERS},
}
EACH = "{%% for m in messages %%}%s{%% endfor %%}"
ANY_ROLE = EACH % "{{ m.role }}={{ m.content }};"
USERS_ONLY = EACH % "{% if m.role == 'user' %}{{ m.content }}{% endif %}"
ONE_SYSTEM = (
    "{% if messages[0].role == 'system' %}[{{ messages[0].content }}]{% endif %}" + USERS_ONLY
)


def calling(arguments, content=None):
    function = {"name": "tide", "arguments": arguments}
    call = {"id": "call12345", "type": "function", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def printing_calls(expression):
    calls = "{%% for c in m.tool_calls %%}{%% set a = c.function.arguments %%}%s{%% endfor %%}"
    return EACH % ("{{ m.content }}" + calls % expression)


@pytest.fixture
def render(tiny):
    """With a template as the model's own."""
    tokenizer = Checkpoint(tiny).tokenizer

    def render(template, messages, **options):
        tokenizer._backend.chat_template = template
        return ChatEncoder(tokenizer).render(messages, Options(**check_options(options, "a test")))

    return render


def test_other_names_of_roles(render):
    roles = ["developer", "human", "gpt", "User", "observation", "function", "critic"]
    text = render(ANY_ROLE, [{"role": role, "content": "x"} for role in roles])
    assert text == "system=x;user=x;assistant=x;user=x;tool=x;tool=x;critic=x;"
    knows_it = "{% if messages[0].role == 'developer' %}!{% endif %}" + ANY_ROLE
    assert render(knows_it, [{"role": "developer", "content": "x"}]) == "!developer=x;"


def test_system_messages_are_joined_for_a_template_that_takes_one(render):
    chat = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, HI]
    assert render(ONE_SYSTEM, chat) == "[A\n\nB]Hi"
    assert render(ANY_ROLE, chat) == "system=A;system=B;user=Hi;"


@pytest.mark.parametrize("arguments", ['{"port": "Öban"}', {"port": "Öban"}], ids=type)
@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("{{ a | tojson }}", '{"port": "Öban"}'),
        ("{{ '' + a }}", '{"port": "Öban"}'),
        ("{{ a }}", '{"port": "Öban"}'),
        ("{% for k, v in a.items() %}{{ k }}={{ v }}{% endfor %}", "port=Öban"),
    ],
)
def test_arguments_reach_a_template_in_the_form_that_it_wants(render, arguments, expression, text):
    assert render(printing_calls(expression), [HI, calling(arguments), RESULT]) == f"Hi{text}2.1 m"


def test_the_other_spellings_of_openais_messages(render):
    chat = [
        {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": ""}},
        {"role": "assistant", "content": "", "refusal": "No", "tool_calls": None},
        {"role": "assistant", "content": "!", "tool_calls": []},
    ]
    template = printing_calls("{{ c.function.name }}{{ a | tojson }}")
    assert render(template + EACH % "{{ 'tool_calls' in m }}", chat) == "f{}No!TrueFalseFalse"


def test_a_call_in_the_spelling_of_llama_3(render):
    chat = [{"role": "assistant", "tool_calls": [{"name": "f", "parameters": {"a": 1}}]}]
    assert render(printing_calls("{{ a | tojson }}"), chat) == '{"a": 1}'


def test_tools_in_each_form(render):
    def tide(port: str):
        """Tides

        Args:
            port: Where
        """

    template = USERS_ONLY + "{{ tools | tojson }}"
    expected = "Hi" + json.dumps([TOOL])
    assert render(template, [HI], tools=[TOOL]) == expected
    assert render(template, [HI], tools=[TOOL["function"]]) == expected
    assert render(template, [HI], chat_template_kwargs={"tools": [TOOL]}) == expected
    assert '"port": {"type": "string"' in render(template, [HI], tools=[tide])
    named = {"default": USERS_ONLY, "tool_use": template}
    assert (render(named, [HI]), render(named, [HI], tools=[TOOL])) == ("Hi", expected)


@pytest.mark.parametrize(
    ("template", "messages", "options", "message"),
    [
        (USERS_ONLY, [HI, {"role": "critic", "content": "Hi"}], {}, r"out messages\[1\].*'critic'"),
        (ONE_SYSTEM, [HI, {"role": "system", "content": "A"}], {}, r"leaves out messages\[1\]"),
        (ANY_ROLE, [HI, calling({})], {}, r"leaves out a tool call of messages\[1\]"),
        (USERS_ONLY, [HI, calling({}, "Wait")], {}, "the text beside the tool calls"),
        (ANY_ROLE, [HI], {"tools": [TOOL]}, "leaves out the tool 'tide'"),
        (ANY_ROLE, [HI], {"tools": [{"type": "web_search"}]}, "Each of tools"),
        (ANY_ROLE, [calling('{"port": ')], {}, "'arguments' must be a JSON object"),
        (ANY_ROLE, [HI | {"content": [{"type": "image", "text": "A cat"}]}], {}, "must be text"),
        (ANY_ROLE, [HI], {"chat_template_kwargs": {"documents": [{"text": "A"}]}}, "the document"),
        (ANY_ROLE, [HI] * 4097, {}, "limit is 4,096"),
    ],
    ids=range(10),
)
def test_what_would_be_lost_is_an_error(render, template, messages, options, message):
    with pytest.raises(SpecjaxError, match=message):
        render(template, messages, **options)


def test_reasoning_that_a_template_drops_is_no_loss(render):
    template = EACH % "{{ m.content.split('</think>')[-1] | trim }};"
    chat = [HI, {"role": "assistant", "content": "<think>Hm</think> Ho "}, HI | {"content": ""}]
    assert render(template, chat) == "Hi;Ho;;"


@pytest.mark.parametrize("own", [False, True])
def test_the_date_can_be_fixed(render, own):
    template = (
        "  {% set form = '%-d %b %Y, %H:%M' %}\n{% if strftime_now is defined %}"
        "{{ strftime_now(form) }} {{ strftime_now('%Y')[2:] | int + 1 }}{% endif %}" + USERS_ONLY
    )
    options = {"template_date": "2020-02-03T04:05", "chat_template": template if own else None}
    assert render(template, [HI], **options) == "3 Feb 2020, 04:05 21Hi"
    assert "2020" not in render(template, [HI])


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ messages[0].content.ljust(10 ** 10) }}",
    ],
    ids=["loops", "one long operation", "memory"],
)
def test_a_template_that_never_ends_is_stopped(render, template):
    with pytest.raises(SpecjaxError, match="needs more than 2 seconds or 1 GB"):
        render(ANY_ROLE, [HI], chat_template=template)
    assert render(ANY_ROLE, [HI], chat_template="{{ bos_token }}" + USERS_ONLY) == "<s>Hi"


@pytest.mark.torch
@pytest.mark.parametrize(
    "name", ["llama3_1", "llama3_2", "qwen2_5", "qwen3", "qwen3_5_think", "glm4moe", "gemma4"]
)
def test_published_templates_give_the_prompt_of_transformers(render, tiny, name):
    from transformers import AutoTokenizer

    path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    template = path.read_text("utf-8")
    rule = {"content": "Answer in Welsh."}
    expected = AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        [rule | {"role": "system"}, HI, calling({"port": "Oban"}), RESULT],
        tools=[TOOL],
        chat_template=template,
        add_generation_prompt=True,
        tokenize=False,
    )
    chat = [rule | {"role": "developer"}, HI, calling('{"port": "Oban"}'), RESULT]
    assert render(template, chat, tools=[TOOL]) == expected
