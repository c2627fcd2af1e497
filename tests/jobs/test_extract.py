import json
import os
from datetime import datetime

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import specjax
from specjax.cli.main import main
from tests.support.checkpoints import BOS
from tests.support.equations import TargetEquations
from tests.support.passes import one_bucket, random_text


def check_states(path, model, layers):
    """In the layout of vLLM: [token, layer, width], beside the ids."""
    found = load_file(path)
    assert {name: array.dtype.name for name, array in found.items()} == {
        "hidden_states": "float32",
        "token_ids": "int64",
    }
    _, streams = TargetEquations(model).states(found["token_ids"])
    expected = np.stack([streams[layer] for layer in layers], axis=1)
    np.testing.assert_allclose(found["hidden_states"], expected, atol=2e-4)
    return found["token_ids"].tolist()


def test_answers_are_covered_and_finished_files_are_kept(tiny, plain, tmp_path):
    prompts = [[7], random_text(70), random_text(33)]
    options = {"layers": [0, 2], "include_output_tokens": True, "max_new_tokens": 9}
    options |= {"platform": one_bucket("cpu", mixed=True), "max_num_seqs": 2}
    paths = specjax.extract(tiny, prompts, tmp_path, **options)
    for path, prompt in zip(paths, prompts, strict=True):
        answer = plain.generate(prompt, max_new_tokens=9).token_ids
        assert check_states(path, tiny, [0, 2]) == prompt + answer[:-1]

    stamps = [path.stat().st_mtime_ns for path in paths]
    assert specjax.extract(tiny, prompts, tmp_path, **options) == paths
    with pytest.raises(specjax.SpecjaxError, match="another prompt, model or options"):
        specjax.extract(tiny, prompts[::-1], tmp_path, **options)
    assert [path.stat().st_mtime_ns for path in paths] == stamps


def test_a_rows_tools_and_options_apply_and_the_job_keeps_its_date(tiny, tmp_path):
    template = "{{ strftime_now('%Y') }}{{ tools[0].function.name }}{{ messages[0].content }}"
    rows = [{"prompt": text, "tools": [{"name": "tide"}], "max_tokens": 1} for text in "ab"]
    options = {"layers": [1], "chat_template": template, "include_output_tokens": True}
    options |= {"platform": one_bucket("cpu"), "max_num_seqs": 2}
    (tmp_path / "old").mkdir()
    notes = {"format_version": "2", "date": "1999-01-01T00:00:00"}
    save_file({}, tmp_path / "old/hs_9.safetensors", notes)
    paths = specjax.extract(tiny, rows, tmp_path / "old", **options)
    assert check_states(paths[1], tiny, [1]) == list(b"1999tideb")

    # Version 1 has no date, so that of the file stands in.
    (tmp_path / "old/hs_9.safetensors").unlink()
    for path in paths:
        with safe_open(path, "numpy") as file:
            notes = {"format_version": "1", "request": file.metadata()["request"]}
        save_file(load_file(path), path, notes)
        os.utime(path, (0, datetime(1999, 6, 1).timestamp()))
    assert specjax.extract(tiny, rows, tmp_path / "old", **options) == paths


@pytest.mark.long
@pytest.mark.usefixtures("command_line")
def test_the_command_takes_the_layers_of_eagle3_and_the_last(deep, tmp_path):
    finished = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    rows = "\n".join(map(json.dumps, [{"prompt": "Hi"}, {"messages": finished}]))
    (tmp_path / "prompts.jsonl").write_text(rows, encoding="utf-8-sig")
    flags = ["--model", deep, "--prompts", tmp_path / "prompts.jsonl", "--output", tmp_path / "out"]
    assert main(["extract", *map(str, flags)]) == 0
    tokens = check_states(tmp_path / "out/hs_0.safetensors", deep, [2, 4, 5, 8])
    assert tokens[:5] == [BOS, *b"u:Hi"]
    whole = check_states(tmp_path / "out/hs_1.safetensors", deep, [2, 4, 5, 8])
    assert whole[:-1] == [*tokens, *b"Yes"]  # the last token closes the turn


@pytest.mark.usefixtures("no_compilation")
@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["Hi"], {"layers": [3]}, "layers"),
        (["Hi"], {}, "Name the layers"),
        (["Hi", "x" * 500], {"layers": [1]}, r"In prompts\[1\]"),
        (None, {"layers": [1]}, "needs prompts"),
        (["Hi"], {"layers": [1], "drafter": "ngram"}, "drafter"),
    ],
)
def test_bad_input_writes_nothing(tiny, tmp_path, prompts, options, message):
    with pytest.raises(specjax.SpecjaxError, match=message):
        specjax.extract(tiny, prompts, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
