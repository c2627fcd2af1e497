import json

import pytest

from specjax import SpecjaxError
from specjax.data.workloads import read_workload

CHAT = [{"role": "user", "content": "Hi"}]
ROWS = [
    {"question_id": 1, "category": "écrit", "turns": ["First\u2028line", "Second"]},
    {"prompt": "Why?"},
    {"messages": CHAT, "category": 7},
    "Bare",
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TASKS = [("First\u2028line", "écrit"), ("Why?", "other"), (CHAT, "7"), ("Bare", "other")]


def read(path, text, **options):
    path.write_text(text, **{"encoding": "utf-8", **options})
    return [task[:2] for task in read_workload(path)]


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.jsonl", LINES, {}),
        ("a.JSONL", f"\n{LINES}\n\n", {"newline": "\r\n", "encoding": "utf-8-sig"}),
        ("a.ndjson", LINES.rstrip(), {"encoding": "utf-16"}),
        ("a.json", json.dumps(ROWS, indent=2), {}),
        ("a.json", LINES.replace('{"', '{ "'), {}),
    ],
)
def test_json_as_people_save_it(tmp_path, name, text, options):
    assert read(tmp_path / name, text, **options) == TASKS


def test_text_has_a_prompt_on_each_line(tmp_path):
    assert read(tmp_path / "a.txt", "One\r\n\r\n[2] Two", newline="") == [
        ("One", "other"),
        ("[2] Two", "other"),
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", LINES + '{"prompt": ', "line 5.*not valid JSON"),
        ("a.jsonl", LINES + '\n{"text": "x"}', r"line 6 of .*but has \['text'\]"),
        pytest.param("a.json", "[" * 10**5, "not valid JSON", id="deeply nested"),
        ("a.txt", " \n", "no prompts"),
        ("a.csv", "prompt,Tools\nHi,saw", "--data-fields Tools"),
        ("a.csv", "question\nHi", "must name the columns"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_bad_file_is_refused(tmp_path, name, text, message):
    with pytest.raises(SpecjaxError, match=message):
        read(tmp_path / name, text)


def test_a_rows_sampling_options_are_read_only_where_they_apply():
    rows = [{"prompt": "Hi", "chat": False, "temperature": 1}]
    assert read_workload([rows[0] | {"N": 3}])[0].options == {"chat": False}
    assert read_workload(rows, own_sampling=True)[0].options == {"chat": False, "temperature": 1}
    with pytest.raises(SpecjaxError, match="one answer for a row"):
        read_workload([rows[0] | {"n": 3}], own_sampling=True)


def test_the_built_in_prompts():
    assert {"chat", "code", "editing"} < {task.category for task in read_workload(None)}
