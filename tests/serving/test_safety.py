"""Who may ask, what they may ask for, and what they learn of each other."""

import contextlib
import json
import re
import sys

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.cli.main import main
from specjax.data.fields import FieldRules
from specjax.openai_format.requests import OPTION_FIELDS
from specjax.serving.access import KEY_VARIABLE, Address, read_keys
from specjax.serving.completions import MAX_BODY_BYTES
from tests.support.passes import random_text
from tests.support.servers import CHAT, KEYS, Connection, serving


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["message"]


def test_only_health_needs_no_key(server):
    wrong = ["", "Bearer", "Bearer first", f"Basic {KEYS[0]}", f"Bearer {KEYS[0]}x", "Bearer é"]
    routes = (
        "/v1/models",
        "/metrics",
        "/openapi.json",
        "/v1/completions",
        "/health/../metrics",
        "/x",
    )
    for value in wrong:
        headers = {"Authorization": value.encode()}
        assert {refusal(server.http.get(r, headers=headers))[0] for r in routes} == {401}
        assert server.http.get("/health", headers=headers).status_code == 200
    for key in KEYS:
        assert server.http.get("/v1/models", headers={"Authorization": f"bearer {key}"}).is_success
    assert refusal(server.http.get("/x"))[0] == 404
    assert refusal(server.http.get("/v1/completions"))[0] == 405


def test_without_keys_no_web_page_gets_in(spare):
    with serving(spare) as server:
        for headers, status in [
            ({"Host": "localhost:1", "Origin": "http://[::1]:3000"}, 200),
            ({"Host": "localhost.example.org"}, 403),
            ({"Origin": "https://example.org"}, 403),
            ({"Origin": "null"}, 403),
        ]:
            assert server.http.get("/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--host", "0.0.0.0"], "needs an API key"),
        (["--host", "::"], "needs an API key"),
        (["--host", "0.0.0.0", "--api-key", ""], "not empty"),
        (["--port", "65536"], "--port"),
        (["--max-queue", "-1"], "--max-queue"),
    ],
)
def test_bad_flags_stop_it_before_it_loads(flags, reason, command_line, capsys, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "")
    assert main(["serve", "--model", "absent", *flags]) == 1
    assert reason in capsys.readouterr().err


def test_a_port_in_use_and_a_missing_extra(server, command_line, capsys, monkeypatch):
    assert main(["serve", "--model", "absent", "--port", str(server.port)]) == 1
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "--model", "absent"]) == 1
    errors = capsys.readouterr().err
    assert "another --port" in errors
    assert "[serve]" in errors


def test_keys_come_from_the_environment_and_allow_any_address(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "a, b")
    assert (read_keys([]), read_keys(["c"])) == (["a", "b"], ["c"])
    assert Address.resolve("0.0.0.0", 1, has_keys=True).address == ("0.0.0.0", 1)


def test_keys_and_salts_share_no_prefix_and_no_draft(server):
    def ask(connection, **salt):
        body = {
            "prompt": random_text(40, 9),
            "max_tokens": 30,
            "temperature": 0,
            "ignore_eos": True,
        }
        *chunks, last = connection.events(**body, **salt, stream_options={"include_usage": True})
        return last["usage"]["prompt_tokens_details"]["cached_tokens"], len(chunks)

    with contextlib.closing(Connection(server.url, KEYS[1])) as other:
        users = [
            (server, {}),
            (other, {}),
            (server, {"cache_salt": "a"}),
            (other, {"cache_salt": "a"}),
        ]
        fresh = ask(server, cache_salt="first")
        assert [ask(connection, **salt) for connection, salt in users] == [fresh] * 4
        for connection, salt in users:
            cached, rounds = ask(connection, **salt)
            assert (cached, rounds < fresh[1] / 2) == (32, True)


def test_any_text_is_a_salt_of_its_own(server):
    def cached_tokens(salt):
        usage = server.post(prompt=random_text(40, 8), max_tokens=1, cache_salt=salt).json()[
            "usage"
        ]
        return usage["prompt_tokens_details"]["cached_tokens"]

    salts = [None, "null", " ", "12345", "1e5", "100000", "a", '"a"']
    assert list(map(cached_tokens, salts)) == [0] * len(salts)
    rows = [{"prompt": "Hi", "cache_salt": salt} for salt in salts]
    assert [FieldRules().read(row).options.get("cache_salt") for row in rows] == salts


def image(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


DEEP = "[" * 900 + "]" * 900
CALL = {"function": {"name": "f", "arguments": f'{{"a": {DEEP}}}'}}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"messages": CHAT, "chat_template": "{{ 1 }}"}, "cannot set a chat template"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set"),
        ({"messages": CHAT, "chatTemplate": "{{ 1 }}"}, "not supported"),
        ({"prompt": "", "images": "page.png"}, "cannot name a file"),
        ({"messages": image("file:///page.png")}, "No file is opened"),
        ({"messages": image("http://127.0.0.1:1/page.png")}, "no URL is fetched"),
        ({"messages": image("data:image/png;base64,AAAA")}, "only text"),
        ({"prompt": "Hi", "generation_config": {}}, "not supported"),
        ({"prompt": "Hi", "logprobs": 21}, "from 0 to 20"),
        ({"prompt": ["Hi"] * 9, "n": 9}, "81 answers"),
        ({"prompt": "Hi" * 999}, "max_model_len"),
        ({"prompt": CHAT}, "must be text"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": "Hi", "temperature": float("nan")}, "but got nan.$"),
        ({"prompt": "Hi", "stream": "yes"}, "stream must be"),
        ({"prompt": "Hi", "stream": True, "regex": "("}, "regex is invalid"),
        ({"prompt": "Hi", "user": json.loads(DEEP[800:-800])}, "nested"),
        ({"messages": [{"role": "assistant", "tool_calls": [CALL]}]}, "nested|leaves out"),
        ({"messages": []}, "empty"),
        ({"prompt": "Hi", "max_tokens": -1}, "^max_tokens must"),
        ({"prompt": "Hi", "cache_salt": ""}, "cache_salt must"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_a_400(server, body, reason):
    status, message = refusal(server.post(**body))
    assert status == 400
    assert re.search(reason, message)


@pytest.mark.parametrize("data", [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b"9" * 10**4], ids=len)
def test_a_body_that_is_no_object_is_a_400(server, data):
    assert refusal(server.http.post("/v1/completions", content=data))[0] == 400


def test_a_large_body_is_a_413_with_or_without_its_length(server):
    for content in (b" " * (MAX_BODY_BYTES + 1), iter([b" " * MAX_BODY_BYTES, b" "])):
        assert refusal(server.http.post("/v1/completions", content=content))[0] == 413


WORDS = st.sampled_from(["type", "text", "function", "name", "role", "user", "content", "1", ""])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.integers()
    | st.floats()
    | WORDS
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = [*sorted(OPTION_FIELDS), "prompt", "messages", "echo", "stream_options", "top_logprobs"]


@pytest.fixture(scope="module")
def paths(server):
    return server.http.get("/openapi.json").json()["paths"]


@settings(max_examples=300)
@given(is_chat=st.booleans(), fields=st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2))
def test_any_body_gets_a_response_that_the_openapi_document_describes(
    server, paths, is_chat, fields
):
    response = server.post(
        **({"messages": CHAT} if is_chat else {"prompt": "Hi"}) | {"max_tokens": 2} | fields
    )
    described = paths[response.url.path]["post"]["responses"][str(response.status_code)]
    jsonschema.validate(response.json(), described["content"]["application/json"]["schema"])
