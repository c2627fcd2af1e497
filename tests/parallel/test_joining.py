"""The roll call that precedes `jax.distributed`, on loopback."""

import logging
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from specjax import SpecjaxError
from specjax.cli import cluster, roll_call
from specjax.cli.main import main
from specjax.cli.roll_call import RollCall
from tests.support.hosts import free_address


@pytest.fixture
def address():
    return free_address()


@pytest.fixture
def start(address):
    def start(number, count, timeout=20):
        return pool.submit(RollCall(address, count, timeout).wait_for_all, number, False)

    with ThreadPoolExecutor(8) as pool:
        yield start


def test_all_go_on_once_the_last_has_come_and_leave_the_port_free(address, start):
    early = [start(2, 3), start(0, 3)]
    time.sleep(0.3)
    host, port = address.split(":")
    with socket.create_connection((host, port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert not any(each.done() for each in early)
    assert [each.result() for each in (start(1, 3), *early)] == [None] * 3
    socket.create_server((host, int(port))).close()


def test_everyone_is_told_who_is_missing(start, caplog, monkeypatch):
    monkeypatch.setattr(roll_call, "_FIRST_REPORT_SECONDS", 0.5)
    with caplog.at_level(logging.INFO, "specjax"):
        for each in (start(0, 4, timeout=1.5), start(2, 4)):
            with pytest.raises(SpecjaxError, match="processes 1, 3 had not joined"):
                each.result()
    assert caplog.text.count("Waiting for processes 1, 3 to join") == 2


@pytest.mark.parametrize(("count", "reason"), [(3, "its own"), (4, "--num-processes 3")])
def test_a_process_that_does_not_belong_is_refused(start, count, reason):
    waiting = [start(0, 3), start(1, 3)]
    time.sleep(0.5)
    with pytest.raises(SpecjaxError, match=reason):
        start(1, count).result()
    assert [each.result() for each in (start(2, 3), *waiting)] == [None] * 3


@pytest.mark.parametrize(("own", "other"), [(0, 1), (1, 0)])
def test_the_command_ends_with_an_error_of_its_own(address, own, other, command_line, capsys):
    flags = f"--coordinator {address} --num-processes 2 --process-id {own} --join-timeout 1"
    assert main(f"batch --input in --output out {flags}".split()) == 1
    assert f"error: After 1 s, process {other} had not joined" in capsys.readouterr().err
    assert not jax.distributed.is_initialized()


def test_a_slurm_job_is_told_too(address, monkeypatch):
    """Slurm is detected before any cloud, and a process other than 0 listens nowhere."""
    slurm = {"JOB_ID": 1, "STEP_NODELIST": "localhost", "NTASKS": 2, "PROCID": 1, "LOCALID": 0}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", address)
    with (
        pytest.raises(SpecjaxError, match="process 0 had not joined"),
        cluster.joined({"distributed": True, "join_timeout": 1}),
    ):
        pytest.fail("It has joined")
