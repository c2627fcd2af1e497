"""The command itself, alone and on two hosts joined over loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from specjax import Engine
from tests.support.checkpoints import write_checkpoint
from tests.support.passes import one_bucket
from tests.support.servers import CHAT, Connection, start_server, wait_for_line

pytestmark = [pytest.mark.long, pytest.mark.slow]


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """Of one layer, since the processes wait for each other twice in each."""
    return write_checkpoint(tmp_path_factory.mktemp("shallow"), num_hidden_layers=1)


@pytest.fixture
def pair(shallow, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = "--model", shallow, "--max-num-seqs", 2, "--tensor-parallel", 2, "--drafter", "ngram"
    flags += "--coordinator", address, "--num-processes", 2
    env = os.environ | {"JAX_LOG_COMPILES": "1"}
    program = "tests.support.one_bucket_host"
    processes = [
        start_server(tmp_path / f"{n}.log", *flags, "--process-id", n, program=program, env=env)
        for n in range(2)
    ]
    yield processes
    for process in processes:
        process.kill()
        process.wait()


def test_two_hosts_answer_as_one_and_either_may_be_told_to_stop(shallow, pair, tmp_path):
    plain = Engine(shallow, drafter=None, max_num_seqs=1, platform=one_bucket("cpu"))
    options = {"max_new_tokens": 200, "ignore_eos": True, "temperature": 0}
    expected = plain.generate("Hi", **options).text
    log = tmp_path / "0.log"
    url = wait_for_line(log, r"at (http://127.0.0.1:\d+)/v1", pair[0])[1]
    with contextlib.closing(Connection(url)) as server:
        (choice,) = server.post(messages=CHAT, max_tokens=9, user="x" * 10**5).json()["choices"]
        alone = plain.generate(CHAT, max_new_tokens=9, temperature=1, seed=choice["seed"])
        assert choice["token_ids"] == alone.token_ids
        assert server.post(prompt="Hi", choices=["a", "b"], echo=True, logprobs=20).is_success

        def stream():
            completions = server.openai.completions
            return completions.create(model="", prompt="Hi", stream=True, extra_body=options)

        with stream() as abandoned:
            next(abandoned)
        server.wait_for("num_requests_running", 0)
        chunks = stream()
        first = next(chunks)
        pair[1].send_signal(signal.SIGTERM)
        assert "".join(chunk.choices[0].text for chunk in (first, *chunks)) == expected
    assert [process.wait(60) for process in pair] == [0, 0]
    before, after = log.read_text().split("Serving ")
    assert "Finished XLA compilation" in before
    assert "compil" not in after.lower()


def test_a_short_soak(shallow):
    script = Path(__file__).parents[2] / "scripts/soak_server.py"
    flags = ["--clients", 8, "--seconds", 3, "--cases", 4, "--prompt-characters", 80]
    flags += ["--model", shallow, "--drafter", "none", "--max-num-seqs", 1]
    done = subprocess.run(
        [sys.executable, script, *map(str, flags)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
