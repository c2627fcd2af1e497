"""Templates, constraints and tools in a job, and tables in and out."""

import csv
import datetime
import decimal
import json

import fsspec
import jsonschema
import pyarrow
import pytest
from pyarrow import parquet

import specjax
from specjax import SpecjaxError
from specjax.cli.main import main
from specjax.data.fields import FieldRules
from specjax.data.rows import Cells
from specjax.jobs.batch.input_file import InputFile
from specjax.jobs.batch.table_output import TableOutput, csv_cell
from tests.support.grammars import SCHEMA
from tests.support.jobs import read_output, write_rows

TICKETS = 'id;Ticket text;choices\n1;"It costs {price}; {0}";a\n2;=HYPERLINK("x");b\n'
LABELLING = {"template": "Spam? {ticket text}", "choices": ["yes", "no"]}
PRINTS_TOOLS = "{{ tools | tojson }}{{ messages[0].content }}"


@pytest.fixture
def label(tiny, shared_engine, tmp_path):
    source = tmp_path / "tickets.csv"
    source.write_text(TICKETS)
    return lambda output, **options: specjax.batch(tiny, source, output, **LABELLING | options)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def prompt_of(row, **options):
    return FieldRules.of(None, None, **options).read(row).turns[0]


def test_one_command_labels_a_table(tiny, shared_engine, tmp_path, command_line):
    (tmp_path / "in.csv").write_text(TICKETS)
    files = ["--input", tmp_path / "in.csv", "--output", tmp_path / "out.csv", "--model", tiny]
    flags = ["--template", "Spam? {Ticket text}", "--system", "Be fair.", "--choices", "yes", "no"]
    assert not main(["batch", *map(str, files), *flags])
    rows = read_csv(tmp_path / "out.csv")
    answer_fields = ["text", "token_ids", "finish_reason", "seed"]
    assert list(rows[0]) == ["index", "id", "Ticket text", "choices", *answer_fields]
    assert [row["Ticket text"] for row in rows] == ["It costs {price}; {0}", '\'=HYPERLINK("x")']
    assert all(row["text"] in ("yes", "no") for row in rows)
    assert read_output(tmp_path / "out.csv.jsonl")[1]["Ticket text"] == '=HYPERLINK("x")'


def test_a_value_is_never_a_template():
    row = {"a": "{b} {{", "b": [1, "é"], "a.b": 2, "prompt": "unused", "temperature": "hot"}
    template = "{{{a}}} {b} {a.b} {temperature}"
    assert prompt_of(row, template=template) == '{{b} {{} [1, "é"] 2 hot'


@pytest.mark.parametrize("template", ["No field", "{", "{}", '{"a": 1} {b}', "{a!r}", 3])
def test_a_bad_template_is_refused(template):
    with pytest.raises(SpecjaxError, match="template"):
        prompt_of({}, template=template)


def test_a_row_that_lacks_a_field_fails_alone(answer):
    rows = answer([{"a": ""}, {"b": 1}, {"a": None}], template="Say {a}")
    assert ["'a'" in row.get("error", "") for row in rows] == [False, True, True]
    rows = answer(b"id,a\n1,\n2\n", "in.csv", template="Say {a}")
    assert ["error" in row for row in rows] == [False, True]


def test_mistakes_that_would_fail_every_row_stop_the_job_at_once(label, tmp_path):
    with pytest.raises(SpecjaxError, match="names 'txet', but no row"):
        label(tmp_path / "out.csv", template="{id}: {txet}")
    with pytest.raises(SpecjaxError, match="not valid Jinja"):
        label(tmp_path / "out.csv", chat_template="{{ x")
    assert label(tmp_path / "out.csv").failed == 0


@pytest.mark.parametrize("name", ["-", "out/", "out.jsonl.xz", "out.xlsx"])
def test_an_output_is_not_named_for_another_format(label, name):
    with pytest.raises(SpecjaxError, match=r"End it with \.jsonl"):
        label(name)


def test_columns_without_a_name_are_copied(answer):
    first, second = answer(b",Unnamed: 0,prompt,,\ncust-17,a,Hi,,\ncust-42,b,Yo,,x\n", "in.csv")
    assert (first["Unnamed: 0_"], first["Unnamed: 0"]) == ("cust-17", "a")
    assert ("Unnamed: 3" in second, second["Unnamed: 4"]) == (False, "x")


def test_a_gap_in_a_table_of_one_column_is_a_row(answer, tmp_path):
    rows = answer(b'text\ngood\n""\n\nbad\n', "in.csv", template="Review: {text}")
    assert [row["input_text"] for row in rows] == ["good", "", "bad"]
    old = InputFile(str(tmp_path / "in.csv"), "csv", version_1_rows=True, prompt_columns=("text",))
    assert [row.value["text"] for row in old.rows()] == ["good", "bad"]


def test_a_temperature_of_the_weather_is_in_doubt():
    values = {"0.8": [], "2": [], "": [], "21": ["temperature"], "21,5": ["temperature"]}
    assert {each: FieldRules().doubtful(Cells(temperature=each)) for each in values} == values
    assert FieldRules().doubtful({"temperature": 35}) == ["temperature"]


def test_a_rows_system_prompt_replaces_the_jobs():
    own = [{"role": "developer", "content": "Own"}, {"role": "user", "content": "Hi"}]
    rows = [Cells(prompt="Hi", system=""), Cells(prompt="Hi", system="Own"), {"messages": own}]
    assert [prompt_of(row, system="Job")[0]["content"] for row in rows] == ["Job", "Own", "Own"]


def test_a_system_column_is_in_doubt_only_if_it_holds_bare_names():
    cells = {"Be brief.": [], "Answer in French": [], "Windows 11": ["system"]}
    assert {cell: FieldRules().doubtful(Cells(system=cell)) for cell in cells} == cells


def test_choices_regex_and_grammar_are_data_unless_a_flag_says_otherwise(answer):
    row = {"prompt": "Hi", "choices": ["ok"], "regex": "(", "grammar": 1, "trace": 2}
    (free,) = answer([row])
    assert free["text"] != "ok"
    assert free.items() >= row.items()
    assert answer([row], option_fields=["choices"], regex="x")[0]["text"] == "ok"


def test_a_bad_schema_fails_its_row_alone_or_the_job_at_once(answer):
    bad = {"type": "array", "uniqueItems": True}
    rows = [{"prompt": "Hi", "json_schema": schema} for schema in (bad, {"const": 12})]
    failed, answered = answer(rows)
    assert ("uniqueItems" in failed["error"], answered["text"]) == (True, "12")
    with pytest.raises(SpecjaxError, match="uniqueItems"):
        answer(["Hi"], json_schema=bad)


def test_openai_rows_get_schemas_and_tool_calls(answer):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}
    bodies = [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"tools": [tool], "tool_choice": "required", "chat_template": PRINTS_TOOLS},
        {"response_format": {"type": "json_object"}, "max_tokens": 1},
        {"tools": [tool]},
    ]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 99}
    *rows, ignored = answer([{"custom_id": "a", "body": chat | body} for body in bodies])
    labelled, called, cut = (row["response"]["body"]["choices"][0] for row in rows)
    jsonschema.validate(json.loads(labelled["message"]["content"]), SCHEMA)
    (call,) = called["message"]["tool_calls"]
    assert (call["function"], len(call["id"])) == ({"name": "f", "arguments": "{}"}, 9)
    assert (called["message"]["content"], called["finish_reason"]) == (None, "tool_calls")
    assert (cut["message"]["content"], cut["finish_reason"]) == ("{", "length")
    assert "leaves out the tool" in ignored["error"]["message"]


def test_parquet_in_and_out(tiny, shared_engine, tmp_path):
    columns = {
        "text": ["a", None, "c"],
        "day": [datetime.date(2026, 1, 31)] * 3,
        "price": [decimal.Decimal("0.10")] * 3,
        "time": pyarrow.array([1, 2, 3], pyarrow.timestamp("ns")),
        "big": [2**63 - 1, -1, None],
    }
    source, output = tmp_path / "in.parquet", tmp_path / "out.parquet"
    parquet.write_table(pyarrow.table(columns), source)
    specjax.batch(tiny, source, output, template="{day}: {text}", regex="ok", seed=2**64 - 1)
    first, failed, _ = parquet.read_table(output).to_pylist()
    assert first == read_output(tmp_path / "out.parquet.jsonl")[0] | {"error": None}
    assert (first["input_text"], first["day"], first["price"]) == ("a", "2026-01-31", "0.10")
    assert first["time"] == "1970-01-01 00:00:00.000000001"
    assert failed["error"].startswith("In row 2:")
    assert (failed["text"], failed["big"]) == (None, -1)


def test_a_parquet_value_that_python_cannot_hold_fails_alone(tiny, shared_engine, tmp_path):
    nested = pyarrow.list_(pyarrow.struct({"at": pyarrow.timestamp("ns")}))
    columns = {
        "prompt": ["a", "b", "c"],
        "events": pyarrow.array([[{"at": 1}], None, []], nested),
        "end": pyarrow.array([0, 2**58, 0], pyarrow.timestamp("us")),
    }
    source, output = tmp_path / "in.parquet", tmp_path / "out.jsonl"
    parquet.write_table(pyarrow.table(columns), source)
    specjax.batch(tiny, source, output, max_new_tokens=1)
    rows = read_output(output)
    assert rows[0]["events"] == [{"at": "1970-01-01 00:00:00.000000001"}]
    assert ["error" in row for row in rows] == [False, True, False]


def test_a_column_never_mixes_inputs_with_answers_or_loses_a_value(tmp_path):
    lines = [
        {"index": 0, "input_content": "in", "mixed": 2**60, "text": "a", "content": "out"},
        {"index": 1, "error": "bad", "content": "in", "mixed": 0.5, "odd": "\ud800"},
    ]
    write_rows(tmp_path / "out.parquet.jsonl", lines)
    TableOutput(str(tmp_path / "out.parquet")).write()
    table = parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert (table["input_content"], table["content"]) == (["in", "in"], ["out", None])
    assert table["mixed"] == [str(2**60), "0.5"]


def test_no_cell_starts_a_formula():
    for text in ("=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tA1", "\r=1", "\uff1d1"):
        assert csv_cell(text) == f"'{text}"
    assert list(map(csv_cell, ["-5", -0.5, "+1e3", "a=1", None])) == [
        "-5",
        "-0.5",
        "+1e3",
        "a=1",
        "",
    ]


def test_a_table_is_never_overwritten(label, tmp_path):
    with pytest.raises(SpecjaxError, match="exists"):
        label(tmp_path / "tickets.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["tickets.csv"]

    output = tmp_path / "out.csv"
    label(output)
    whole = output.read_bytes()
    output.write_text("edited")
    assert (label(output).rows, output.read_text()) == (2, "edited")
    output.unlink()
    assert (label(output).tokens, output.read_bytes()) == (0, whole)


def test_a_table_is_the_same_after_resuming_and_in_a_bucket(label, tmp_path):
    output, lines = tmp_path / "out.csv", tmp_path / "out.csv.jsonl"
    label(output)
    whole = output.read_bytes()
    output.unlink()
    lines.write_bytes(lines.read_bytes()[:-9])
    with pytest.raises(SpecjaxError, match="begun with template"):
        label(output, template="Ham? {ticket text}")
    label(output)
    assert output.read_bytes() == whole

    url = f"memory://{tmp_path.name}/out.csv"
    label(url)
    assert fsspec.open(url).open().read() == whole
