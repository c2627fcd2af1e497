import gzip
import json

import pytest

import specjax
from specjax import SpecjaxError
from specjax.cli.main import main
from tests.support.jobs import read_output, write_rows

PROMPTS = ["Où, ça?", 'Say "a;b"']
ROWS = [{"prompt": prompt} for prompt in PROMPTS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt\n1,"Où, ça?"\n2,"Say ""a;b"""\n'
SAVED = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "blank lines.jsonl": ("\n" + LINES.replace("\n", "\r\n \r\n")).encode(),
    "wide.jsonl": LINES.encode("utf-16"),
    "no suffix": LINES.rstrip().encode(),
    "zipped.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "strings.json": json.dumps(PROMPTS).encode(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "plain.csv": CSV.encode(),
    "old mac.csv": CSV.replace("\n", "\r").encode(),
    "excel.csv": 'sep=;\r\nID;Prompt\r\n1;Où, ça?\r\n2;"Say ""a;b"""\r\n;\r\n'.encode("utf-8-sig"),
    "unicode text.txt": 'id\tPROMPT\r\n1\tOù, ça?\r\n2\t"Say ""a;b"""\r\n'.encode("utf-16"),
    "lines.txt": "\r\n\r\n".join(PROMPTS).encode("utf-8-sig"),
}


def request(name, **body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **body}}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved_the_answers_are_the_engines(answer, plain, name):
    expected = plain.generate(PROMPTS, chat=True, max_new_tokens=6, temperature=1, seed=5)
    keys = "text", "token_ids", "finish_reason", "seed"
    for index, row in enumerate(answer(SAVED[name], name, temperature=1, seed=5)):
        assert (row["index"], row["prompt"]) == (index, PROMPTS[index])
        assert [row[key] for key in keys] == [getattr(expected[index], key) for key in keys]
    assert index == 1


def test_a_rows_options_win_and_its_fields_are_kept(answer, plain):
    own = {"temperature": 0.5, "seed": 9, "logprobs": 2}
    (row,) = answer([{"id": "a", "text": "mine", "prompt": "Hi", "max_tokens": 3, **own}])
    expected = plain.generate("Hi", chat=True, max_new_tokens=3, **own)
    assert (row["id"], row["input_text"], row["input_seed"]) == ("a", "mine", 9)
    assert row["token_ids"] == expected.token_ids
    assert [each["logprob"] for each in row["logprobs"]] == [e.logprob for e in expected.logprobs]
    (cells,) = answer(b"Prompt;Temperature;seed;Max Tokens;top_k\nHi;0,5;9;3.0;\n", "in.csv")
    (texts,) = answer([{"prompt": "Hi", "Temperature": "0.5", "seed": "9", "max-tokens": 3}])
    assert cells["token_ids"] == texts["token_ids"] == expected.token_ids


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("in.csv", b"System,prompt\nBe brief,Hi", "'System' is copied"),
        ("in.jsonl", b'{"prompt": "Hi", "turns": ["Ho"]}', "'turns' is copied"),
        ("in.tsv", b'id\tprompt\n1\t"Hi\n2\tHo"\n', "quote in line 2"),
    ],
)
def test_what_may_not_mean_what_it_says_gets_a_warning(answer, name, content, warning):
    with pytest.warns(UserWarning, match=warning):
        assert len(answer(content, name)) == 1


def test_each_turn_sees_the_answers_before_it(answer, plain):
    (row,) = answer([{"turns": ["One", "Two"]}], n=2, temperature=1)
    assert len({each["seed"] for each in row["answers"]}) == 4
    assert row["text"] == row["answers"][0]["text"]
    first, second = row["answers"][2:]
    said = zip(("user", "assistant", "user"), ("One", first["text"], "Two"), strict=True)
    chat = [{"role": role, "content": content} for role, content in said]
    replay = plain.generate(chat, max_new_tokens=6, temperature=1, seed=second["seed"])
    assert second["token_ids"] == replay.token_ids


def test_shards_share_out_the_whole_job(answer):
    rows = [f"Row {n}" for n in range(5)]
    whole = answer(rows, temperature=1)
    assert [answer(rows, temperature=1, shard=f"{n}/3") for n in range(3)] == [
        whole[n::3] for n in range(3)
    ]
    assert answer(rows, shard=(6, 7)) == []


@pytest.mark.torch
def test_openais_own_types_read_the_answers(answer):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    chat = [{"role": "user", "content": "Hi"}]
    rows = [request("a", messages=chat, logprobs=True, top_logprobs=2), request("b", prompt="Hi")]
    for kind, row in zip((ChatCompletion, Completion), answer(rows), strict=True):
        assert len(kind.model_validate(row["response"]["body"]).choices) == 1


def test_openai_requests(answer, plain):
    chat = [{"role": "user", "content": "Hi"}]
    rows = answer(
        [
            request("a", messages=chat, max_completion_tokens=4, n=2),
            request("b", prompt="Hi", logprobs=1),
            request("c", messages=chat, tools=[{"type": "function"}]),
        ]
    )
    assert [row["custom_id"] for row in rows] == ["a", "b", "c"]
    first, second = (row["response"]["body"] for row in rows[:2])
    expected = plain.generate(chat, max_new_tokens=4)
    assert [choice["message"]["content"] for choice in first["choices"]] == [expected.text] * 2
    assert first["usage"]["total_tokens"] == len(expected.prompt_token_ids) + 8
    assert second["choices"][0]["text"] == plain.generate("Hi", max_new_tokens=6).text
    assert rows[2]["response"] is None
    assert "line 3: 'tools' is not supported" in rows[2]["error"]["message"]


BAD_ROWS = {
    b'{"prompt": "cut': "not valid JSON",
    b'{"prompt": null}': "is null",
    b'{"question": "Hi"}': "needs one of the keys",
    b'{"prompt": "Hi", "temperature": -1}': "temperature",
    b'{"prompt": "caf\xe9"}': "not UTF-8",
    b'{"prompt": [99999]}': "99999",
    b'{"prompt": "\\ud800"}': "",
    b'{"turns": ["Hi", 3]}': "list of texts",
    b'{"prompt": "%s"}' % (b"x" * 500): "400",
    b'{"prompt": "Hi", "x": %s}' % (b"[" * 99 + b"]" * 99): "nested",
    b"[" * 100_000: "nested",
}


def test_bad_rows_are_reported_and_the_rest_go_on(
    tiny, shared_engine, tmp_path, command_line, capsys
):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(b"\n".join([b'{"prompt": "Hi"}', b"", *BAD_ROWS, b'{"prompt": "Hi"}']))
    command = f"batch --model {tiny} --input {source} --output {output} --max-new-tokens 3".split()
    assert main(command) == 3
    first, *bad, last = read_output(output)
    assert first["token_ids"] == last["token_ids"]
    err = capsys.readouterr().err
    for line, (row, reason) in enumerate(zip(bad, BAD_ROWS.values(), strict=True), start=3):
        assert row["error"].startswith(f"In line {line}: ")
        assert reason in row["error"]
        assert f"In line {line}: " in err
    assert "13 rows, of which 11 failed" in err
    assert main(command) == 3


def test_a_stray_quote_spoils_one_row(answer):
    rows = answer(b'id,prompt\n1,"open\n2,Hi\n3,a,b\n4,"two\nlines"\n', "in.csv")
    assert [row.get("prompt") or row["error"][:9] for row in rows] == [
        *("In line 2", "Hi", "In line 4", "two\nlines")
    ]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("in.jsonl", b"\n", "no prompts"),
        ("in.csv", b"id,question\n1,Hi\n", "one of them 'prompt'"),
        ("in.csv", b"prompt,Prompt\n1,Hi\n", "2 columns"),
        ("in.json", b'[{"prompt": "a"},\n{"prompt": }]', "line 2"),
        ("in.json", b'[{"prompt": "a"},\n', "inside its array"),
        ("in.xlsx", b"PK\x03\x04...", "workbook"),
        ("in.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "cannot be read"),
    ],
)
def test_a_file_beyond_use_is_refused(answer, tmp_path, name, content, reason):
    with pytest.raises(SpecjaxError, match=reason):
        answer(content, name)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"shard": "2/2"}, "shard must be"),
        ({"input": "nowhere.jsonl"}, "does not exist"),
        ({"output": "in.jsonl"}, "exists"),
        ({"output": "."}, "must be a file"),
        ({"output": "out.csv"}, "JSON Lines"),
        ({"output": "nosuch://out.jsonl"}, "needs its package"),
        ({"temprature": 1}, "temperature"),
        ({"logit_bias": {999: 1}}, "999"),
    ],
)
def test_bad_options(tiny, shared_engine, tmp_path, monkeypatch, options, reason):
    monkeypatch.chdir(tmp_path)
    before = write_rows(tmp_path / "in.jsonl", ROWS).read_bytes()
    with pytest.raises(SpecjaxError, match=reason):
        specjax.batch(tiny, **{"input": "in.jsonl", "output": "out.jsonl"} | options)
    assert (tmp_path / "in.jsonl").read_bytes() == before
