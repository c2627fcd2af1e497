import io
import os
import re
import signal
import subprocess
import sys

import pytest

from specjax.cli.main import build_parser, main
from specjax.engine.config import ENGINE_OPTIONS
from specjax.engine.inputs.options import LOGPROB_OPTIONS, OPTION_NAMES
from tests.support.checkpoints import RECITED, write_checkpoint


@pytest.fixture
def run(reciter, capsys, command_line):
    def run(*arguments):
        status = main(["generate", "--model", str(reciter), *arguments])
        return status, *capsys.readouterr()

    return run


def start(model, *arguments, **environment):
    command = [sys.executable, "-m", "specjax", "generate", "--model", model, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def test_the_answer_alone_goes_to_standard_output(run):
    status, out, err = run("Hi")
    assert (status, out) == (0, RECITED + "012\n")
    *progress, closing = err.splitlines()
    assert {line.split()[0] for line in progress} == {"Loading", "Using", "Compiling"}
    assert "Using the drafter 'recycle' ..." in progress
    assert re.fullmatch(
        r"19 tokens, [\d.]+ tokens/s, 1\.\d\d tokens per round, .*CPU kernels.*", closing
    )


def test_flags_reach_the_engine(run, reciter):
    flags = ["--drafter", str(reciter), "--tree", "{0: [1, 2], 1: [3]}", "--stop", "1", "--raw"]
    _, out, err = run("x", *flags, "--no-skip-special-tokens", "--logit-bias", '{"5": -1}')
    assert out == "yz<|turn|>0\n"
    assert "2.50 tokens per round" in err


def test_show_drafts_colours_the_drafted_text(run, reciter):
    _, out, _ = run(
        "Hi", "--drafter", str(reciter), "--num-speculative-tokens", "2", "--show-drafts"
    )
    marked = out.replace("\x1b[0m\x1b[32m", "").replace("\x1b[32m", "[").replace("\x1b[0m", "]")
    assert marked == "[ab]c[ ]é[🙂\\x1b]x[yz01]2\n"


def test_a_terminal_gets_no_control_characters(run, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run("Hi", "--drafter", "none")[1] == RECITED.replace("\x1b", r"\x1b") + "012\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_from_standard_input(run, monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é0".encode(encoding))))
    assert run("-", "--raw", "--drafter", "none", "--max-model-len", "5")[1] == "1\n"


@pytest.mark.parametrize(
    "arguments",
    [[""], ["Hi", "--top-p", "2"], ["Hi", "--model", "./\x1b[2J"], ["Hi", "--tree", "[("]],
)
def test_an_error_is_one_line(run, no_compilation, arguments):
    status, out, err = run(*arguments)
    assert (status, out) == (1, "")
    assert re.fullmatch("specjax: error: [ -~]+\n", err)


@pytest.mark.parametrize(
    ("extra", "hint"), [("--max-new-token", "mean --max-new-tokens?"), ("there", "Put quotes")]
)
def test_an_unexpected_argument_gets_a_hint(run, capsys, extra, hint):
    with pytest.raises(SystemExit, match="2"):
        run("Hi", extra)
    assert hint in capsys.readouterr().err


def test_choices_that_are_joined_with_commas_are_refused(run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("Hi", "--choices", "yes,no")
    assert "no commas" in capsys.readouterr().err


def test_every_option_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["generate", "--help"])
    flags = set(re.findall(r"--([\w-]+)", capsys.readouterr().out))
    missing = {
        name for name in (*ENGINE_OPTIONS, *OPTION_NAMES) if name.replace("_", "-") not in flags
    }
    assert missing == {
        "n",
        *LOGPROB_OPTIONS,
        "chat",
        "images",
    }  # it prints one text; --raw; --image


@pytest.mark.slow
def test_an_unwritable_compilation_cache_costs_a_warning(reciter, tmp_path):
    (tmp_path / "file").touch()
    process = start(
        reciter,
        "Hi",
        "--drafter",
        "none",
        XDG_CACHE_HOME=str(tmp_path / "file"),
        JAX_COMPILATION_CACHE_DIR="",
        PYTHONIOENCODING="ascii",
    )
    out, err = process.communicate()
    assert (process.returncode, out) == (0, f"{RECITED}012\n".encode("ascii", "backslashreplace"))
    assert re.findall(rb"(?i)warning: (.{21})", err) == [b"The compilation cache"]


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["SIGINT", pytest.param("SIGTERM", marks=pytest.mark.long), None])
def test_a_signal_or_a_closed_pipe_leaves_no_traceback(tmp_path, stop):
    model = write_checkpoint(tmp_path, max_position_embeddings=100_000)
    with start(model, "Hi", "--ignore-eos", "--drafter", "none") as process:
        process.stdout.read(1)
        if stop:
            process.send_signal(signal.Signals[stop])
            process.stdout.read()
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == (130 if stop else 141)
