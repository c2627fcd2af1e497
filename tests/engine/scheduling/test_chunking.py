"""On the CPU kernels, no bit depends on how prompts are chunked, packed or mixed with rounds."""

import os
import subprocess
import sys

import pytest

from tests.support.chunkings import check_chunkings
from tests.support.gemma4 import write_pair
from tests.support.qwen3_5 import write_qwen3_5


def test_with_a_draft_model_and_an_int8_cache(tiny, tiny_draft):
    check_chunkings(tiny, drafter=tiny_draft, dtype="bfloat16", kv_dtype="int8")


@pytest.mark.long
@pytest.mark.slow
def test_under_the_xla_flags_that_users_have(tiny, tmp_path):
    """The other tests switch off much of what XLA and LLVM would fuse."""
    ours = ("XLA_FLAGS", "JAX_DISABLE_MOST_OPTIMIZATIONS")
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    models = [tiny, write_qwen3_5(tmp_path / "recurrent"), write_pair(tmp_path / "gemma")]
    command = [sys.executable, "-m", "tests.support.chunkings", *models]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
