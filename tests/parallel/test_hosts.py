"""Two real processes, joined over loopback."""

import dataclasses
import os
import signal
from unittest import mock

import pytest

import specjax
from specjax.cli.main import main
from specjax.jobs.compile.chips import CHIPS
from specjax.ops.platforms import select
from specjax.ops.platforms.meshes import Layout
from specjax.ops.platforms.select import xla_platform
from tests.support.checkpoints import write_checkpoint
from tests.support.hosts import free_address
from tests.support.jobs import read_output, start_batch, varied_rows, wait_for_growth, write_rows
from tests.support.passes import one_bucket

ONE_BUCKET = "tests.support.one_bucket_host"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Of two layers, one for each stage of a pipeline."""
    return write_checkpoint(tmp_path_factory.mktemp("shallow"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def tiny_draft(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("draft"), disturbance=0.12, num_hidden_layers=1)


@pytest.fixture
def start_pair(tiny, tmp_path):
    started = []

    def start_pair(*flags, devices=1, programs=("specjax", "specjax"), second=()):
        address = free_address()
        flags += (
            "--model",
            tiny,
            "--input",
            tmp_path / "in.jsonl",
            "--out",
            tmp_path / "out.jsonl",
        )
        flags += ("--coordinator", address, "--num-processes", 2, "--max-num-seqs", 4)
        env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "SPECJAX_NUM_THREADS": "1"}
        for number, program in enumerate(programs):
            own = "--process-id", number, *second * number
            started.append(start_batch(*flags, *own, program=program, env=env))
        return started[-2:]

    yield start_pair
    for process in started:
        process.kill()
        process.communicate()


def outcomes(processes):
    errors = [process.communicate(timeout=300)[1] for process in processes]
    return [process.returncode for process in processes], errors


def tokens(path):
    return [[each.get("token_ids") for each in r.get("answers", [r])] for r in read_output(path)]


@pytest.mark.long
@pytest.mark.slow
def test_a_pipelines_job_outlives_either_host(tiny, tiny_draft, tmp_path, start_pair):
    source, output = write_rows(tmp_path / "in.jsonl", varied_rows(150)), tmp_path / "out.jsonl"
    alone = {"drafter": None, "platform": one_bucket("cpu")}
    specjax.batch(tiny, source, tmp_path / "alone.jsonl", **alone)
    flags = "--pipeline-parallel", 2, "--drafter", "ngram", "--num-speculative-tokens", 2

    for killed in (1, 0):
        pair = start_pair(*flags, programs=(ONE_BUCKET, ONE_BUCKET))
        wait_for_growth(output, *pair)
        pair[killed].kill()
        statuses, errors = outcomes(pair)
        assert statuses[killed] == -signal.SIGKILL
        assert statuses[1 - killed] in (1, -signal.SIGABRT), errors
        assert ("Resuming" in errors[0]) == (killed == 0)

    assert len(read_output(output)) < 150
    specjax.batch(tiny, source, output, **alone)  # with one stage
    assert tokens(output) == tokens(tmp_path / "alone.jsonl")


@pytest.mark.long
@pytest.mark.slow
def test_a_host_that_is_late_with_its_download_is_waited_for(tmp_path, start_pair):
    write_rows(tmp_path / "in.jsonl", ["Hi"])
    flags = "--tensor-parallel", 2, "--drafter", "none", "--max-new-tokens", 2
    statuses, errors = outcomes(
        start_pair(*flags, programs=(ONE_BUCKET, "tests.support.late_host"))
    )
    assert statuses == [0, 0], errors


@pytest.mark.long
@pytest.mark.soak
@pytest.mark.slow
def test_a_job_outlives_its_hosts(tiny, tiny_draft, tmp_path, start_pair):
    source, output = write_rows(tmp_path / "in.jsonl", varied_rows(60)), tmp_path / "out.jsonl"
    specjax.batch(tiny, source, tmp_path / "alone.jsonl", drafter=None, platform=one_bucket("cpu"))
    tree = "--tensor-parallel", 2, "--drafter", tiny_draft, "--tree", "{0: [1, 2], 1: [3]}"
    plain = "--tensor-parallel", 2, "--drafter", "none"

    for flags, stop, ends in [
        (plain, signal.SIGKILL, [1, -signal.SIGKILL]),
        (tree, signal.SIGTERM, [130, 130]),
    ]:
        pair = start_pair(*flags, programs=(ONE_BUCKET, ONE_BUCKET))
        wait_for_growth(output, *pair)
        pair[1].send_signal(stop)
        statuses, errors = outcomes(pair)
        assert statuses == ends, errors
        assert ("one of them has stopped" in errors[0]) == (stop == signal.SIGKILL)

    # The default drafter's policy goes by the clock.
    slowed = ONE_BUCKET, "tests.support.slow_host"
    statuses, errors = outcomes(start_pair("--tensor-parallel", 2, devices=2, programs=slowed))
    assert statuses == [3, 3], errors
    assert "Resuming" in errors[0]
    assert tokens(output) == tokens(tmp_path / "alone.jsonl")


@pytest.mark.long
@pytest.mark.slow
def test_a_file_that_one_host_lacks_stops_both(tmp_path, start_pair):
    write_rows(tmp_path / "in.jsonl", ["Hi"])
    statuses, errors = outcomes(start_pair(second=("--input", tmp_path / "other.jsonl")))
    assert statuses == [1, 1]
    assert "On process 1: The prompts" in errors[0]


def test_gpus_on_several_hosts_share_no_autotuning():
    """A host that loads a stored program would never do its share. No GPU is needed to see that."""
    devices = mock.Mock(local=[CHIPS["cuda"]])
    platform = dataclasses.replace(xla_platform(CHIPS["cuda"]), devices=devices)
    options = dict(select._across_hosts(platform, Layout(16)).compiler_options)
    assert options["xla_gpu_shard_autotuning"] is False


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--process-id 0", "go together"),
        ("--coordinator localhost --num-processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator localhost:1 --num-processes 2 --process-id 2", "--process-id"),
        ("--coordinator localhost:99999 --num-processes 2 --process-id 0", "HOST:PORT"),
        ("--join-timeout nan", "--join-timeout"),
    ],
)
def test_bad_cluster_flags(flags, reason, command_line, capsys):
    assert main(f"batch --input in --output out {flags}".split()) == 1
    assert reason in capsys.readouterr().err
