"""However a job is stopped, its output ends up as an unbroken run's, byte for byte."""

import contextlib
import errno
import itertools
import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path
from typing import ClassVar
from unittest import mock

import fsspec
import pytest

import specjax
from specjax import SpecjaxError
from specjax.jobs.batch import object_store, run
from specjax.jobs.batch.input_file import InputShard
from specjax.jobs.batch.pipeline import Pipeline
from specjax.jobs.batch.writer import OutputWriter
from tests.support.checkpoints import edit_json
from tests.support.jobs import (
    Bucket,
    Killed,
    read_output,
    start_batch,
    varied_rows,
    wait_for_growth,
    write_rows,
)
from tests.support.one_bucket_host import COMMIT_SECONDS

URL = "bucket://jobs/out.jsonl"


class Job:
    unbroken_runs: ClassVar = {}  # each is run once, and shared by the tests

    def __init__(self, model, folder, rows):
        self.model = model
        self.input = write_rows(folder / "in.jsonl", varied_rows(rows))
        self.output = folder / "out.jsonl"
        if (model, rows) not in self.unbroken_runs:
            summary = self.run(output=folder / "whole.jsonl")
            self.unbroken_runs[model, rows] = summary, (folder / "whole.jsonl").read_bytes()
        self.whole, self.expected = self.unbroken_runs[model, rows]

    def run(self, **changes):
        return specjax.batch(**{k: vars(self)[k] for k in ("model", "input", "output")} | changes)

    def start(self, *flags, **settings):
        files = "--model", self.model, "--input", self.input, "--output", self.output
        return start_batch(*files, *flags, **settings)


@pytest.fixture
def job(tiny, shared_engine, tmp_path, monkeypatch):
    """It commits after every step, and does not wait for the disk, since no power is cut."""
    monkeypatch.setattr(OutputWriter, "due", True)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Job(tiny, tmp_path, 14)


@pytest.fixture
def store(monkeypatch):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    monkeypatch.setattr(Bucket, "objects", {})
    monkeypatch.setattr(Bucket, "changes_left", float("inf"))
    monkeypatch.setattr(object_store, "_BEAT_SECONDS", 0.02)
    return Bucket.objects


@contextlib.contextmanager
def at_step(number, action):
    steps, real = itertools.count(), Pipeline.step

    def step(self):
        if next(steps) == number:
            action()
        return real(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pipeline, "step", step)
        yield


def die():
    raise Killed


def stop_midway(job, **changes):
    with at_step(30, die), pytest.raises(Killed):
        job.run(**changes)


@pytest.mark.parametrize("debris", [b"", b'{"index": 9, "te', b"\0\0\0\0\n"])
def test_every_run_makes_headway_and_none_repeats_work(job, debris):
    for runs in itertools.count():
        with at_step(9, die), contextlib.suppress(Killed):
            job.run()
            break
        job.output.write_bytes(job.output.read_bytes() + debris)
        assert runs < 60
    assert runs > 5
    assert job.output.read_bytes() == job.expected
    assert (job.run().rows, job.run().failed, job.run().tokens) == (14, 1, 0)


def test_rows_that_the_manifest_counted_may_be_lost(job):
    stop_midway(job)
    job.output.write_bytes(job.output.read_bytes()[:300])
    assert job.run().tokens < job.whole.tokens
    assert job.output.read_bytes() == job.expected


def test_a_manifest_that_lags_behind_the_rows_catches_up(job):
    manifest = job.output.with_name("out.jsonl.manifest.json")
    stop_midway(job)
    assert json.loads(manifest.read_text())["begun"]
    job.output.write_bytes(b"".join(job.expected.splitlines(keepends=True)[:-1]))
    job.run()
    assert job.output.read_bytes() == job.expected
    assert json.loads(manifest.read_text())["begun"] == {}


def test_a_full_disk(job):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(job.expected) * 2 // 3, usual[1]))
    try:
        with pytest.raises(SpecjaxError, match="free space"):
            job.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert 0 < len(read_output(job.output)) < 14
    job.run()
    assert job.output.read_bytes() == job.expected


def test_a_signal_saves_what_is_not_yet_due(job, monkeypatch):
    monkeypatch.setattr(OutputWriter, "due", False)
    with at_step(30, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        job.run()
    assert 0 < len(read_output(job.output)) < 14
    job.run()
    assert job.output.read_bytes() == job.expected


@pytest.mark.parametrize("output", ["disk", URL])
def test_what_would_change_the_answers_is_refused(job, tiny_draft, tmp_path, store, output):
    job.output = job.output if output == "disk" else URL
    stop_midway(job)
    stretched = shutil.copytree(job.model, tmp_path / "stretched")
    edit_json(stretched / "config.json", rope_theta=50.0)
    for changes, reason in [
        ({"input": write_rows(tmp_path / "other.jsonl", varied_rows(15))}, "another input"),
        ({"model": tiny_draft}, "another model"),
        ({"model": stretched}, "another model"),
        ({"temperature": 1}, "temperature=None, not 1"),
        ({"seed": 1}, "seed=0, not 1"),
        ({"quantize": "int8"}, "quantize"),
        ({"kv_dtype": "int8"}, "kv_dtype"),
        ({"shard": "0/2"}, "shard"),
        ({"chat": False}, "chat"),
        ({"acceptance": "rejection"}, "acceptance"),
    ]:
        with pytest.raises(SpecjaxError, match=reason):
            job.run(**changes)
    moved = shutil.copytree(job.model, tmp_path / "moved")
    job.input.write_bytes(job.input.read_text().replace("\n", "\r\n").encode("utf-16"))
    done = job.run(
        model=moved, dtype="float32", drafter="ngram", max_num_seqs=2, n=1, max_model_len=400
    )
    assert 0 < done.tokens < job.whole.tokens


@pytest.mark.parametrize("output", ["disk", URL])
def test_a_second_copy_is_refused(job, store, output):
    def run_another():
        with pytest.raises(SpecjaxError, match="Another run"):
            job.run()

    job.output = job.output if output == "disk" else URL
    with at_step(30, run_another):
        job.run()
    assert (store.get("jobs/out.jsonl") or job.output.read_bytes()) == job.expected


def test_a_smaller_cache_would_end_answers_sooner(job, monkeypatch, caplog):
    stop_midway(job)
    monkeypatch.setattr(run, "Engine", specjax.Engine)
    with pytest.raises(SpecjaxError, match="begun with room for sequences of 400 tokens"):
        job.run(cache_bytes=300_000)
    assert specjax.Engine(job.model, cache_bytes=300_000).max_model_len < 400
    assert "not the model's 400" in caplog.text


def test_an_edited_output_or_a_later_format_is_left_alone(job):
    stop_midway(job)
    edited = job.output.read_bytes().split(b"\n", 1)[1]
    job.output.write_bytes(edited)
    with pytest.raises(SpecjaxError, match="Line 1 "):
        job.run()
    edit_json(job.output.with_name("out.jsonl.manifest.json"), format_version=3)
    with pytest.raises(SpecjaxError, match="format_version"):
        job.run()
    assert job.output.read_bytes() == edited


def save_as_an_editor_does(path, data):
    path.with_name("new").write_bytes(data)
    path.with_name("new").replace(path)


MEDDLING = {
    "replaced": lambda path: save_as_an_editor_does(path, path.read_bytes()),
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: os.truncate(path, 300),
}


@pytest.mark.parametrize("how", MEDDLING)
@pytest.mark.parametrize("when", ["midway", "at the end"])
def test_an_output_that_is_meddled_with_stops_the_job_which_then_resumes(job, how, when):
    def meddle(*_):
        MEDDLING[how](job.output)

    last_moment = mock.patch.object(InputShard, "check_unchanged", meddle)
    with (
        at_step(30, meddle) if when == "midway" else last_moment,
        pytest.raises(SpecjaxError, match="while the job ran"),
    ):
        job.run()
    job.run()
    assert job.output.read_bytes() == job.expected


def test_an_output_that_is_overwritten_in_place(job):
    def overwrite():
        with job.output.open("r+b") as file:
            file.seek(30)
            file.write(b'"')

    with at_step(30, overwrite), pytest.raises(SpecjaxError, match="was edited"):
        job.run()
    with pytest.raises(SpecjaxError, match="Line 1 "):
        job.run()


@pytest.mark.parametrize("save", [Path.write_bytes, save_as_an_editor_does])
def test_an_input_that_is_edited_and_restored(tiny, shared_engine, tmp_path, monkeypatch, save):
    monkeypatch.setattr(OutputWriter, "due", True)
    rows = [{"prompt": f"Row {n}", "max_tokens": 2, "pad": "x" * 9000} for n in range(40)]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    before = source.read_bytes()
    with (
        at_step(3, lambda: save(source, before.replace(b"Row", b"Cow"))),
        pytest.raises(SpecjaxError, match="changed while the job ran"),
    ):
        specjax.batch(tiny, source, output)
    source.write_bytes(before)
    specjax.batch(tiny, source, output)
    assert [row["prompt"] for row in read_output(output)] == [row["prompt"] for row in rows]


def test_a_locked_output_is_read_only_through_its_own_descriptor(job, monkeypatch):
    """On an SMB share a lock is mandatory, so any other descriptor would be refused."""
    stop_midway(job)
    real_open, opened = Path.open, []

    def open_once(path, *arguments, **options):
        if path == job.output and opened:
            raise PermissionError(errno.EACCES, "Permission denied")
        if path == job.output:
            opened.append(path)
        return real_open(path, *arguments, **options)

    with mock.patch.object(Path, "open", open_once):
        assert job.run().tokens < job.whole.tokens
    assert job.output.read_bytes() == job.expected


def test_a_job_keeps_its_date(job, plain):
    template = "{{ strftime_now('%Y') }}{{ messages[0].content }}"
    write_rows(job.input, ["Hi", "Ho"])
    options = {"chat_template": template, "max_new_tokens": 5}
    with at_step(0, die), pytest.raises(Killed):
        job.run(**options)
    edit_json(job.output.with_name("out.jsonl.manifest.json"), date="1999-12-31T23:59:59")
    job.run(**options)
    expected = plain.generate(list(b"1999Ho"), max_new_tokens=5)
    assert read_output(job.output)[1]["token_ids"] == expected.token_ids


@pytest.mark.parametrize("protocol", ["bucket:/", "file://", "memory://"])
def test_an_interrupted_join_publishes_nothing(job, store, tmp_path, protocol):
    url = f"{protocol}{tmp_path}/run [1]/out [a].jsonl"
    files, path = fsspec.core.url_to_fs(url)
    real = object_store.ObjectStoreOutput._parts

    def interrupted(self, manifest):
        yield next(real(self, manifest))
        raise KeyboardInterrupt

    with (
        mock.patch.object(object_store.ObjectStoreOutput, "_parts", interrupted),
        pytest.raises(KeyboardInterrupt),
    ):
        job.run(output=url)
    assert not files.exists(path)
    assert job.run(output=url).tokens == 0
    assert files.cat_file(path) == job.expected
    (left,) = files.ls(f"{path}.parts", detail=False)
    assert "manifest" in left


def test_a_bucket_that_has_lost_rows_does_not_pass_for_whole(job, store):
    job.run(output=URL)
    store["jobs/out.jsonl"] = job.expected[:-9]
    with pytest.raises(SpecjaxError, match="no longer holds the 14 rows"):
        job.run(output=URL)
    store.clear()
    stop_midway(job, output=URL)
    del store[next(name for name in store if "part-" in name)]
    with pytest.raises(SpecjaxError, match="but the job wrote 14"):
        job.run(output=URL)
    assert "jobs/out.jsonl" not in store


def test_a_missing_bucket_is_not_created(job, store, monkeypatch):
    def no_such_bucket(*_):
        raise FileNotFoundError

    monkeypatch.setattr(Bucket, "async_impl", True)  # as the stores of clouds are
    monkeypatch.setattr(Bucket, "makedirs", lambda *_, **__: pytest.fail("It was created"))
    monkeypatch.setattr(Bucket, "pipe_file", no_such_bucket)
    with pytest.raises(SpecjaxError, match=r"The bucket of .* does not exist"):
        job.run(output=URL)


def test_a_bucket_survives_a_death_at_any_write(job, store):
    store["jobs/in.jsonl"], chance = job.input.read_bytes(), random.Random(0)
    for runs in itertools.count():
        Bucket.changes_left = chance.randrange(40)
        with contextlib.suppress(Killed):
            job.run(input="bucket://jobs/in.jsonl", output=URL)
            break
        assert runs < 99
    assert runs > 5
    assert store["jobs/out.jsonl"] == job.expected
    assert not [name for name in store if "part-" in name]


def test_a_bucket_survives_a_death_while_it_joins_the_parts(job, store):
    real = object_store.ObjectStoreOutput.finish
    for changes in range(5):

        def finish(self, manifest, changes=changes):
            Bucket.changes_left = changes
            real(self, manifest)

        store.clear()
        with (
            mock.patch.object(object_store.ObjectStoreOutput, "finish", finish),
            pytest.raises(Killed),
        ):
            job.run(output=URL)
        Bucket.changes_left = float("inf")
        assert job.run(output=URL).tokens == 0
        assert store["jobs/out.jsonl"] == job.expected


def test_a_file_url_is_a_bucket(job):
    stop_midway(job, output=f"file://{job.output}")
    assert not job.output.exists()
    job.run(output=f"file://{job.output}")
    assert job.output.read_bytes() == job.expected


@pytest.mark.long
@pytest.mark.slow
def test_a_process_that_is_killed_at_random_moments(tiny, shared_engine, tmp_path):
    job, chance = Job(tiny, tmp_path, 200), random.Random(0)
    for stop, flags in [
        (signal.SIGKILL, ()),
        (signal.SIGTERM, ()),
        (signal.SIGKILL, ("--drafter", "none")),
    ]:
        process = job.start("--max-num-seqs", 3, *flags, program="tests.support.slow_host")
        wait_for_growth(job.output, process)
        time.sleep(chance.uniform(0, 1.2 * COMMIT_SECONDS))
        process.send_signal(stop)
        err = process.communicate()[1]
        assert process.returncode == (130 if stop == signal.SIGTERM else -stop), err
    process = job.start("--max-num-seqs", 4, "--drafter", "none")
    assert "Resuming after" in process.communicate()[1]
    assert process.returncode == 3
    assert job.output.read_bytes() == job.expected
    assert json.loads(job.output.with_name("out.jsonl.manifest.json").read_text())["begun"] == {}
