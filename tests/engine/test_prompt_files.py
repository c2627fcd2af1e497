import json

import pytest

from specjax import SpecjaxError
from specjax.engine.prompt_files import read_workload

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
        ("a.txt", LINES.rstrip(), {"encoding": "utf-16"}),
        ("a.json", json.dumps(ROWS, indent=2), {}),
        ("a.json.txt", json.dumps(ROWS, indent=2), {}),
        ("a.txt", LINES.replace('{"', '{ "'), {}),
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
        ("a.csv", "question\nHi", "must name the columns"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_bad_file_is_refused(tmp_path, name, text, message):
    with pytest.raises(SpecjaxError, match=message):
        read(tmp_path / name, text)


def test_the_built_in_prompts():
    assert {"chat", "code", "editing"} < {task.category for task in read_workload(None)}
