"""Files as people save them give the rows that they meant."""

import bz2
import csv
import gzip
import io
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.data import files
from specjax.data.files import format_of, open_prompts, read_rows

TWO = [{"id": "1", "prompt": "A river"}, {"id": "2", "prompt": "A planet"}]
TABLE = "id,prompt\n1,A river\n2,A planet\n"


@pytest.fixture
def read(tmp_path):
    def read(name, content, format=None):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_prompts(str(path)) as text:
            rows = read_rows(text, name, format_of(name, format))
            return [(row.problem and f"{row.place}: {row.problem}") or row.value for row in rows]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "Use these words in a sentence: twists, turns\nName a river, and say where it is.\n",
        '["a", "b"] is a list: sort it\n{"prompt": "Hi"}\n',
        "  indented\tprompt\nsep=;\n",
    ],
)
def test_text_is_never_taken_for_another_format(read, text):
    assert read("a.txt", text) == text.splitlines()


def test_the_format_comes_from_the_name_or_the_option(read):
    for name in ("a.CSV", "a.jsonl.csv", "a [1].tsv"):
        assert read(name, TABLE) == TWO
    assert read("a.txt", TABLE, "csv") == read("a", TABLE, "csv") == TWO
    assert read("a.csv.gz", gzip.compress(TABLE.encode("utf-16"))) == TWO
    assert read("a.csv.bz2", bz2.compress(TABLE.encode())) == TWO
    assert format_of("https://example.com/a.jsonl.gz?key=b.c", None) == "jsonl"
    for name, format, message in [
        ("a", None, "--format"),
        ("a.csv.zip", None, "zip archive"),
        ("a.csv", "xml", "format must be"),
    ]:
        with pytest.raises(SpecjaxError, match=message):
            read(name, TABLE, format)
    with pytest.raises(SpecjaxError, match=r"end its name with \.gz"):
        read("a.csv", gzip.compress(TABLE.encode(), mtime=0))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_every_reader_takes_every_encoding_and_line_end(read, encoding, end):
    rows = [{"prompt": "Où 🦊"}, {"prompt": "b"}]
    for name, text, expected in [
        ("a.txt", "Où 🦊\n\nb", ["Où 🦊", "b"]),
        ("a.csv", "prompt\nOù 🦊\n\nb", rows),
        ("a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows), rows),
        ("a.json", json.dumps(rows, indent=1, ensure_ascii=False), rows),
    ]:
        assert read(name, text.replace("\n", end).encode(encoding)) == expected


def test_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, TABLE.encode("utf-16"))
    os.close(writing)
    with open(reading), open_prompts(f"/dev/fd/{reading}") as text:
        assert [row.value for row in read_rows(text, "a pipe", "csv")] == TWO


@pytest.mark.parametrize(
    "title",
    [
        "Prompts for March\n\n",
        "Prompts for March,\n,\n",
        '"Report, 2026"\nExported,today,by me\n\n',
        "Conversations\n",
        "Prompts for March, by Ann\n",
        "Report,March 2025\n",
        "sep=,\nA title\n",
    ],
)
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_title_above_the_header_is_skipped(read, title, delimiter):
    assert read("a.csv", (title + TABLE).replace(",", delimiter)) == TWO


def test_a_title_or_a_row_may_hold_the_name_of_a_column(read):
    assert read("a.csv", "Export: id, prompt, notes\n" + TABLE.replace(",", ";")) == TWO
    question = "Conversations, debates and talks: how do they differ?"
    assert read("a.csv", f"prompt\n{question}\n") == [{"prompt": question}]


def test_a_cell_that_says_prompt_is_no_header(read):
    with pytest.raises(SpecjaxError, match="one of them 'prompt'"):
        read("a.csv", "id,kind\n1,answer\n2,prompt\n3,answer\n")
    assert read("a.csv", "Title\nprompt\nHi, you\nSay, prompt\n") == [
        {"prompt": "Hi, you"},
        {"prompt": "Say, prompt"},
    ]


def test_cells_keep_their_spaces_unless_the_header_shows_them_to_be_layout(read):
    assert read("a.csv", "prompt,stop\n    return x , Q:\n") == [
        {"prompt": "    return x ", "stop": " Q:"}
    ]
    assert read("a.csv", 'id, prompt\n1, "A, b"\n') == [{"id": "1", "prompt": "A, b"}]


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt\n1,"Name a river\n2,Name a planet\n3,Convert 12"\n4,Name a bird\n',
        'prompt;id\n"Name a river;T-9\nName a planet;T-10\nConvert 12";T-11\nName a bird;T-12\n',
        'kind\tprompt\nx\t"Name a river\ny\tName a planet\nz\tConvert 12"\nx\tName a bird\n',
        'topic,prompt\ngeo,"A river\nouter space,A planet, please\nunits,Convert 12"\nzoo,A bird\n',
        'id, prompt\n3fa, "A river\n7c, A planet\nb20, Convert 12"\n9, A bird\n',
    ],
)
def test_rows_between_two_stray_quotes_are_not_merged(read, text):
    with pytest.raises(SpecjaxError, match=r"line 2 closes only in line 4.*--format quoted-csv"):
        read("a.csv", text)
    assert [row["prompt"].count("\n") for row in read("a.csv", text, "quoted-csv")] == [2, 0]


def test_a_cell_of_several_lines_is_one_cell(read):
    for cell in ("def f():\n\treturn 1", "Sort:\nname\tage"):
        assert read("a.tsv", f'id\tprompt\n1\t"{cell}"\n') == [{"id": "1", "prompt": cell}]
    assert len(read("a.csv", 'kind,prompt\nletter,"Dear Ann\nWell, no"\n')) == 1
    assert read("a.csv", 'id,prompt\n1,"Dear Ann\nWell, no"\n"2","Add\n3,4"\n') == [
        {"id": "1", "prompt": "Dear Ann\nWell, no"},
        {"id": "2", "prompt": "Add\n3,4"},
    ]


@given(st.lists(st.text('ab ,;"\n\té', min_size=1), min_size=1), st.sampled_from(",;|"))
def test_what_a_csv_writer_saved_is_read_back(prompts, delimiter):
    rows = [{"id": str(number), "prompt": prompt} for number, prompt in enumerate(prompts)]
    file = io.StringIO()
    writer = csv.DictWriter(file, ["id", "prompt"], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    file.seek(0)
    assert [row.value for row in read_rows(file, "a.csv", "csv")] == rows


def test_json_in_each_layout(read):
    rows = [{"role": "user", "content": "doc A", "prompt": "Rain"}, {"role": "user", "prompt": "b"}]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    spread = "\n".join(json.dumps(row, indent=2) for row in rows)
    assert read("a.json", json.dumps(rows)) == read("a.json", lines) == rows
    assert read("a.jsonl", spread) == read("a.jsonl", json.dumps(rows, indent=2)) == rows
    assert read("a.json", lines + "{\n" + lines)[2].startswith("line 3: It is not valid JSON")


def test_each_line_of_json_lines_is_one_row(read):
    assert read("a.jsonl", '{\n{"prompt": "a"}\n')[1:] == [{"prompt": "a"}]
    assert read("a.jsonl", '["a", "b"]\n["c", "d"]\n') == [["a", "b"], ["c", "d"]]
    with pytest.raises(SpecjaxError, match="second array at line 2"):
        read("a.json", '["a", "b"]\n["c", "d"]\n')


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt"])
def test_rows_that_cross_a_chunk(read, name):
    rows = ["x" * size for size in (files.CHUNK - 3, 1, 5 * files.CHUNK, *range(1, 999))]
    lines = rows if name == "a.txt" else map(json.dumps, rows)
    assert read(name, json.dumps(rows) if name == "a.json" else "\n".join(lines)) == rows
