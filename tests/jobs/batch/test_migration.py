"""Jobs with a manifest of version 1 resume. version_1_jobs.jsonl has some that 0.1.0 wrote."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

import specjax
from specjax import SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from tests.support.checkpoints import edit_json
from tests.support.jobs import read_output

STORED = Path(__file__).with_name("version_1_jobs.jsonl").read_text().splitlines()
JOBS = {job["name"]: job for job in map(json.loads, STORED)}
pytestmark = pytest.mark.usefixtures("shared_engine")


class OldJob:
    """As it stood after its first `done` rows."""

    def __init__(self, name, model, folder, done=1):
        stored = JOBS[name]
        self.model, self.input, self.output = model, folder / name, folder / "out.jsonl"
        self.input.write_text(stored["input"])
        self.finished = "".join(stored["output"][:done])
        self.output.write_text(self.finished)
        self.whole = [json.loads(line) for line in stored["output"]]
        # The weights are made anew for each run of the tests.
        identity = stored["manifest"]["identity"] | {"model or lora": Checkpoint(model).digest()}
        begun = {f"{done}/0": {"tokens": [7], "logprobs": []}}
        self.manifest = stored["manifest"] | {"identity": identity, "rows": done, "begun": begun}
        (folder / "out.jsonl.manifest.json").write_text(json.dumps(self.manifest))

    def resume(self, **options):
        done = specjax.batch(self.model, self.input, self.output, max_new_tokens=3, **options)
        assert self.output.read_text().startswith(self.finished)
        assert not done.failed
        return read_output(self.output)


def token_ids(row):
    return (
        row["response"]["body"]["choices"][0]["token_ids"]
        if "response" in row
        else row["token_ids"]
    )


@pytest.mark.parametrize(
    "name", ["plain.jsonl", "lines.txt", "no suffix", "arrays.jsonl", "openai.jsonl"]
)
def test_it_ends_as_it_would_have(tiny, tmp_path, name):
    job = OldJob(name, tiny, tmp_path)
    assert list(map(token_ids, job.resume())) == list(map(token_ids, job.whole))
    assert json.loads((tmp_path / "out.jsonl.manifest.json").read_text())["format_version"] == 2
    job.output.write_text(job.finished)  # what it inherited outlasts the migration
    assert list(map(token_ids, job.resume())) == list(map(token_ids, job.whole))


def test_later_cells_keep_their_spaces_and_the_columns_their_meaning(tiny, tmp_path, plain):
    _, second = OldJob("spaces.csv", tiny, tmp_path).resume()
    options = {"temperature": 0.5, "seed": second["seed"], "max_new_tokens": 3}
    assert second["token_ids"] == plain.generate("  Two", chat=True, **options).token_ids
    assert len(second["answers"]) == 2


def test_a_gzipped_file_whose_name_does_not_say_so(tiny, tmp_path):
    job = OldJob("plain.jsonl", tiny, tmp_path)
    job.input.write_bytes(gzip.compress(job.input.read_bytes()))
    assert job.resume() == job.whole


def test_settings_that_it_did_not_apply_stay_off(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("specjax.jobs.batch.run.Engine", specjax.Engine)
    model = shutil.copytree(tiny, tmp_path / "model")
    banned = token_ids(json.loads(JOBS["openai.jsonl"]["output"][1]))
    settings = {"num_beams": 4, "suppress_tokens": banned, "temperature": 5.0}
    edit_json(model / "generation_config.json", **settings)
    assert token_ids(OldJob("openai.jsonl", model, tmp_path).resume()[1]) == banned


def test_in_a_bucket(tiny, tmp_path):
    job = OldJob("lines.txt", tiny, tmp_path)
    (parts := tmp_path / "old.jsonl.parts").mkdir()
    (parts / "part-abc-00000000.jsonl").write_text(job.finished)
    edit_json(parts / "manifest-0000000002-abc.json", **job.manifest | {"parts": {"abc": 1}})
    specjax.batch(tiny, job.input, f"file://{tmp_path}/old.jsonl", max_new_tokens=3)
    assert read_output(tmp_path / "old.jsonl") == job.whole


def test_another_input_is_still_refused(tiny, tmp_path):
    job = OldJob("plain.jsonl", tiny, tmp_path)
    job.input.write_text(job.input.read_text().replace("Two", "Three"))
    with pytest.raises(SpecjaxError, match="another input"):
        job.resume()
    assert job.output.read_text() == job.finished


@pytest.mark.parametrize(("name", "format"), [("inches.csv", "quoted-csv"), ("prose.txt", "csv")])
def test_a_reading_that_may_have_been_wrong_must_be_confirmed(tiny, tmp_path, name, format):
    job = OldJob(name, tiny, tmp_path)
    with pytest.raises(SpecjaxError, match=f"--format {format}"):
        job.resume()
    assert job.resume(format=format) == job.whole


def test_what_was_data_stays_data_unless_the_user_says_otherwise(tiny, tmp_path):
    job = OldJob("data.csv", tiny, tmp_path)
    assert job.resume() == job.whole
    job = OldJob("data.csv", tiny, tmp_path)
    rows = job.resume(option_fields=["System"], data_fields=["Tools"], parse_special_tokens=True)
    assert rows[1]["token_ids"] != job.whole[1]["token_ids"]
