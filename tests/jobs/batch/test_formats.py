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
    "no last line end.jsonl": LINES.rstrip().encode(),
    "zipped.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "strings.json": json.dumps(PROMPTS).encode(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "plain.csv": CSV.encode(),
    "old mac.csv": CSV.replace("\n", "\r").encode(),
    "excel.csv": 'sep=;\r\nID;Prompt\r\n1;Où, ça?\r\n2;"Say ""a;b"""\r\n;\r\n'.encode("utf-8-sig"),
    "unicode text.tsv": 'id\tPROMPT\r\n1\tOù, ça?\r\n2\t"Say ""a;b"""\r\n'.encode("utf-16"),
    "lines.txt": "\r\n\r\n".join(PROMPTS).encode("utf-8-sig"),
}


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
    (cells,) = answer(
        b"Prompt;Temperature;seed;Max Tokens;top_k\nHi;0,5;9;3.0;\n",
        "in.csv",
        option_fields="Temperature",
    )
    (texts,) = answer([{"prompt": "Hi", "temperature": "0.5", "seed": "9", "max-tokens": 3}])
    assert cells["token_ids"] == texts["token_ids"] == expected.token_ids


def test_columns_that_may_be_data_are_never_applied_in_silence(answer, tmp_path):
    table = b"n,prompt,Temperature,Stop\n1,A river,,Baker Street\n300,A bird,19.0,Oval\n"
    with pytest.raises(SpecjaxError, match="--data-fields n Stop Temperature or --option-fields"):
        answer(table, "in.csv")
    assert not list(tmp_path.glob("out*"))
    rows = answer(table, "in.csv", data_fields=["n", "Temperature", "Stop"])
    assert [row["Temperature"] for row in rows] == ["", "19.0"]
    expected = answer(["A river", "A bird"])
    assert [row["token_ids"] for row in rows] == [row["token_ids"] for row in expected]


def test_a_system_prompt_comes_before_each_turn(answer, plain):
    (row,) = answer([{"system": "Be brief", "turns": ["One", "Two"]}])
    said = zip(
        ["system", "user", "assistant", "user"],
        ("Be brief", "One", row["text"], "Two"),
        strict=True,
    )
    chat = [{"role": role, "content": content} for role, content in said]
    assert row["answers"][1]["token_ids"] == plain.generate(chat, max_new_tokens=6).token_ids


@pytest.mark.slow
def test_a_row_cannot_hang_the_job(answer):
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    rows = answer(["Hi", {"prompt": "Hi", "chat_template": endless}, "Bye"])
    assert ["text" in row for row in rows] == [True, False, True]
    assert "more than 2 seconds" in rows[1]["error"]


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
        ({"output": "out.xlsx"}, "End it with"),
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


def test_a_row_can_have_its_prompt_scored(answer, plain):
    (row,) = answer(b"prompt,prompt_logprobs,max_tokens\nHello,1,0\n", "in.csv", chat=False)
    first, *expected = plain.generate("Hello", prompt_logprobs=1, max_new_tokens=0).prompt_logprobs
    assert (row["text"], row["prompt_logprobs"][0]) == ("", first)
    assert [each["logprob"] for each in row["prompt_logprobs"][1:]] == [e.logprob for e in expected]
