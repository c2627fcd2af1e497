"""Options are declared once, with types that an editor can show."""

import dataclasses
import subprocess
import sys

import pytest

from specjax.engine.inputs.options import OPTION_NAMES, Options

PROGRAM = """
from typing import assert_type

import specjax
from specjax import Piece, Result

engine = specjax.Engine("model", quantize="int8", max_num_seqs=4)
assert_type(engine.generate("Hi", temperature=0.5), Result)
assert_type(engine.generate([{"role": "user", "content": "Hi"}]), Result)
assert_type(engine.generate(["Hi", specjax.Request("Ho")], n=2), list[Result])
assert_type(engine.generate("Hi", n=2), Result | list[Result])
assert_type(specjax.generate("model", [1, 2], drafter=None, stop="."), Result)
assert_type(next(engine.stream("Hi")), Piece)
engine.generate("Hi", temprature=0.5)  # type: ignore[call-overload]
specjax.Engine("model", max_num_seqs="4")  # type: ignore[arg-type]
"""


def test_each_option_of_a_request_has_a_default():
    assert {field.name for field in dataclasses.fields(Options)} == set(OPTION_NAMES)


@pytest.mark.long
@pytest.mark.slow
def test_a_type_checker_knows_the_options_and_the_results(tmp_path):
    pytest.importorskip("mypy")
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    done = subprocess.run([sys.executable, "-m", "mypy", str(program)], capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
