"""The whole engine through the kernels' interpreters, and the choice of attention."""

import dataclasses
import runpy
import sys
from pathlib import Path

import pytest

from pallas_kernels.tpu import attention as tpu
from specjax import Engine, SpecjaxError
from specjax.jobs.compile.chips import CHIPS
from specjax.ops.pallas.select import with_attention
from specjax.ops.platforms.select import choose_platform, xla_platform
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import (
    lowering_of,
)
from tests.support.passes import random_text

SCRIPT = str(Path(__file__).parents[2] / "scripts/check_interpreted.py")
WIDE = {"head_dim": 64, "num_attention_heads": 4, "dtype": "bfloat16"}


@pytest.mark.long
def test_smollm2_gives_the_same_tokens(family, monkeypatch, capsys):
    """With three of its layers. The script exits with an error if a token differs."""
    monkeypatch.setattr(sys, "argv", [SCRIPT, family, "--layers", "3"])
    runpy.run_path(SCRIPT, run_name="__main__")
    assert "interpreter" in capsys.readouterr().out


@pytest.mark.long
def test_a_drafter_and_a_window(attention, tmp_path):
    model = write_checkpoint(tmp_path, "Mistral", sliding_window=40, num_hidden_layers=1, **WIDE)
    options = {"drafter": model, "tree": {0: [1, 2], 1: [3]}, "max_num_seqs": 1}
    found, expected = (
        Engine(model, attention=name, **options).generate(
            random_text(123), max_new_tokens=12, ignore_eos=True
        )
        for name in (attention, "xla")
    )
    assert found.token_ids == expected.token_ids
    assert found.stats.tokens_per_round == 3


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"attention": "pallas"}, "needs a TPU or a GPU"),
        ({"attention": "flash"}, "attention"),
        ({"attention": "interpret-tpu"}, "multiples of 64 up to 512, not 12"),
        ({"attention": "interpret-tpu", "kv_dtype": "int8"}, "not int8"),
    ],
)
def test_a_back_end_that_is_named_runs_or_raises(tiny, no_compilation, options, reason):
    with pytest.raises(SpecjaxError, match=reason):
        Engine(tiny, **options)


def test_otherwise_xla_takes_over_and_says_so_once(tiny, plain, caplog):
    platform = choose_platform("cpu", {"attention": "interpret-tpu"})
    kernels = dataclasses.replace(platform.kernels, required=False)
    engine = Engine(tiny, drafter=None, platform=dataclasses.replace(platform, kernels=kernels))
    found, expected = (each.generate("Hi", max_new_tokens=9) for each in (engine, plain))
    assert found.token_ids == expected.token_ids
    (message,) = caplog.messages
    assert "Using XLA's attention" in message
    assert "its own attention in place of" in engine.kernels
    assert lowering_of(engine).platform.context_buckets[0] == 512


@pytest.mark.long
@pytest.mark.parametrize("fault", [None, "erred by", "failed a trial"])
def test_a_kernel_is_tried_on_its_device_before_it_is_trusted(tmp_path, monkeypatch, caplog, fault):
    def faulty(queries, pool, metadata, *options):
        assert fault == "erred by", "No such instruction"
        return real(queries, pool, metadata._replace(mask=metadata.mask | True), *options)

    platform, real = choose_platform("cpu", {"attention": "interpret-tpu"}), tpu.attend
    if fault:
        monkeypatch.setattr(tpu, "attend", faulty)
    pallas._fault.cache_clear()
    kernels = dataclasses.replace(platform.kernels, required=False, trial_device=platform.device)
    Engine(
        write_checkpoint(tmp_path, **WIDE), platform=dataclasses.replace(platform, kernels=kernels)
    )
    assert [fault in message for message in caplog.messages] == [True] * bool(fault)


def test_the_platform_picks_its_kernel(caplog):
    def kernels(chip):
        return with_attention(xla_platform(chip), "auto").kernels

    assert kernels(CHIPS["tpu-v5e"]).kernel.__name__ == "pallas_kernels.tpu"
    ampere = dataclasses.replace(CHIPS["cuda"], device_kind="A100", compute_capability="8.0")
    assert not isinstance(kernels(ampere), PallasKernels)
    assert "needs a Hopper GPU, not A100" in caplog.text
