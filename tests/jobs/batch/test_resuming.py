"""However a job is stopped, its output ends up as an unbroken run's, byte for byte."""

import contextlib
import itertools
import json
import random
import resource
import shutil
import signal
import time
from unittest import mock

import fsspec
import pytest

import specjax
from specjax import SpecjaxError
from specjax.jobs.batch import bucket, disk, run
from specjax.jobs.batch.ledger import Ledger
from specjax.jobs.batch.pipeline import Pipeline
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

URL = "bucket://jobs/out.jsonl"


class Job:
    def __init__(self, model, folder, rows):
        self.model, self.output = model, folder / "out.jsonl"
        self.input = write_rows(folder / "in.jsonl", varied_rows(rows))
        self.whole = self.run(output=folder / "whole.jsonl")
        self.expected = (folder / "whole.jsonl").read_bytes()

    def run(self, **changes):
        return specjax.batch(**{k: vars(self)[k] for k in ("model", "input", "output")} | changes)

    def start(self, *flags, **settings):
        files = "--model", self.model, "--input", self.input, "--output", self.output
        return start_batch(*files, *flags, **settings)


@pytest.fixture
def job(tiny, shared_engine, tmp_path, monkeypatch):
    """It commits after every step."""
    monkeypatch.setattr(Ledger, "due", True)
    return Job(tiny, tmp_path, 14)


@pytest.fixture
def store(monkeypatch):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    monkeypatch.setattr(Bucket, "objects", {})
    monkeypatch.setattr(Bucket, "changes_left", float("inf"))
    monkeypatch.setattr(bucket, "_BEAT_SECONDS", 0.02)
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
    monkeypatch.setattr(Ledger, "due", False)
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
    edit_json(job.output.with_name("out.jsonl.manifest.json"), format_version=2)
    with pytest.raises(SpecjaxError, match="format_version"):
        job.run()
    assert job.output.read_bytes() == edited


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
    real = bucket.BucketOutput.finish
    for changes in range(5):

        def finish(self, manifest, changes=changes):
            Bucket.changes_left = changes
            real(self, manifest)

        store.clear()
        with mock.patch.object(bucket.BucketOutput, "finish", finish), pytest.raises(Killed):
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
def test_a_process_that_is_killed_at_random_moments(tiny, tmp_path):
    job, chance = Job(tiny, tmp_path, 700), random.Random(0)
    for stop, flags in [
        (signal.SIGKILL, ()),
        (signal.SIGTERM, ()),
        (signal.SIGKILL, ("--drafter", "none")),
    ]:
        process = job.start("--max-num-seqs", 3, *flags, program="tests.support.slow_host")
        wait_for_growth(job.output, process)
        time.sleep(chance.uniform(0, 1.2 * disk.DiskOutput.commit_seconds))
        process.send_signal(stop)
        err = process.communicate()[1]
        assert process.returncode == (130 if stop == signal.SIGTERM else -stop), err
    process = job.start()
    assert "Resuming after" in process.communicate()[1]
    assert process.returncode == 3
    assert job.output.read_bytes() == job.expected
    assert json.loads(job.output.with_name("out.jsonl.manifest.json").read_text())["begun"] == {}
