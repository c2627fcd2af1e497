"""The whole engine through the kernels' interpreters, and the choice of attention."""

import dataclasses
import runpy
import sys
from pathlib import Path

import jax
import pytest

from specjax import Engine, SpecjaxError
from specjax.jobs.compile import compilers
from specjax.jobs.compile.chips import CHIPS
from specjax.jobs.compile.job import CompileJob, absent_platform
from specjax.ops.pallas.cases import AttentionCase
from specjax.ops.pallas.select import with_attention
from specjax.ops.pallas.trials import TrialError, Trials
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.sampling import XlaSampler
from specjax.ops.specs import AttentionSpec, Extras, KVCacheSpec
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import (
    lowering_of,
)
from tests.support.passes import one_bucket, random_text
from tests.support.shapes import LLAMA_8B, write_config

SCRIPT = str(Path(__file__).parents[2] / "scripts/check_interpreted.py")
WIDE = {"head_dim": 64, "num_attention_heads": 4, "dtype": "bfloat16"}


@pytest.mark.long
@pytest.mark.parametrize(
    "family", ["tpu", pytest.param("gpu", marks=pytest.mark.soak)], indirect=True
)
def test_smollm2_gives_the_same_tokens(family, monkeypatch, capsys):
    """With three of its layers. The script exits with an error if a token differs."""
    monkeypatch.setattr(sys, "argv", [SCRIPT, family, "--layers", "3"])
    runpy.run_path(SCRIPT, run_name="__main__")
    assert "interpreter" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.parametrize(
    "family", ["tpu", pytest.param("gpu", marks=pytest.mark.soak)], indirect=True
)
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


def tried_on_the_cpu():
    """The TPU's interpreter, as a platform that tries its kernels and may give way."""
    platform = with_attention(one_bucket("reference"), "interpret-tpu")
    kernels = dataclasses.replace(platform.kernels, trials=Trials(platform.device, required=False))
    return dataclasses.replace(platform, kernels=kernels, sampler=XlaSampler(branches=False))


def test_otherwise_xla_takes_over_and_says_so_once(tiny, plain, caplog):
    engine = Engine(tiny, drafter=None, platform=tried_on_the_cpu())
    found, expected = (each.generate("Hi", max_new_tokens=9) for each in (engine, plain))
    assert found.token_ids == expected.token_ids
    (message,) = caplog.messages
    assert "Using XLA's attention" in message
    assert "which is slower" in message
    assert engine.kernels.endswith("but its own attention")
    assert lowering_of(engine).platform.context_buckets == ()
    lowering_of(engine).platform.kernels.trials.give_way("experts", "", "a program needs more")
    assert engine.kernels.endswith("but its own attention and experts")


def test_an_int8_cache_is_sized_for_tritons_offsets(tmp_path, monkeypatch):
    if jax.__version_info__ < (0, 11, 2):
        pytest.skip("The GPU kernels need JAX 0.11.2")
    monkeypatch.setattr(compilers, "targets", lambda *_: [])
    model = write_config(tmp_path, LLAMA_8B | {"num_hidden_layers": 16, "hidden_size": 2048})
    job = CompileJob(model, CHIPS["cuda-a100"], {"kv_dtype": "int8", "drafter": None})
    assert job.lowering.state_shapes.kv_cache[0].entries.size == 2**31


def test_each_kind_of_layer_is_tried_once_and_only_success_is_kept(tmp_path, monkeypatch, caplog):
    def try_out(case, kernels):
        tried.append(case.spec.window)
        assert case.spec.window is None, "No such instruction"

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(AttentionCase, "try_out", try_out)
    monkeypatch.setattr("specjax.ops.pallas.tpu.CacheCase.try_out", lambda *arguments: None)
    kinds = ["full_attention", "sliding_attention"] * 2
    windows = {"use_sliding_window": True, "sliding_window": 9, "layer_types": kinds}
    model = write_checkpoint(tmp_path / "m", "Qwen3", num_hidden_layers=4, **windows, **WIDE)
    for expected in ([None, 9], [9]):
        tried = []
        caplog.clear()
        Engine(model, drafter=None, platform=tried_on_the_cpu())
        assert tried == expected
        (message,) = caplog.messages
        assert "failed a trial on this device (No such instruction" in message

    for stored in (tmp_path / "cache/specjax/kernels").iterdir():
        stored.write_text("tr")
    tried = []
    Engine(model, drafter=None, platform=tried_on_the_cpu())
    assert tried == [None, 9]


@dataclasses.dataclass(frozen=True)
class Faulty(ReferenceKernels):
    fault: str
    page_size = 16
    exact = False

    def attend(self, queries, kv_cache, metadata, spec, sinks):
        if self.fault == "mask" and not metadata.is_causal:
            metadata = metadata.replace(mask=metadata.mask | True)
        spec = dataclasses.replace(spec, window=None) if self.fault == "window" else spec
        sinks = None if self.fault == "sinks" else sinks
        return super().attend(queries, kv_cache, metadata, spec, sinks)

    def compact_kv_caches(self, kv_caches, *rest):
        return kv_caches if self.fault == "commit" else super().compact_kv_caches(kv_caches, *rest)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "where"),
    [("window", "prefill"), ("sinks", "prefill"), ("mask", "a tree"), ("commit", "a step after")],
)
def test_a_trial_notices_a_wrong_kernel(fault, where):
    spec = AttentionSpec(4, KVCacheSpec(2, 16, 16, "float32"), 0.25, window=9)
    with pytest.raises(TrialError, match=where):
        AttentionCase(spec, Extras(sinks=True), lengths=(30, 19)).try_out(Faulty(fault))


@pytest.mark.parametrize(
    ("chip", "expected"), [("tpu-v5e", "Tpu"), ("cuda", "Hopper"), ("cuda-a100", "Triton")]
)
def test_the_platform_picks_its_kernels(chip, expected, caplog, monkeypatch):
    monkeypatch.setattr(compilers, "targets", lambda *_: [])
    platform = absent_platform(CHIPS[chip], {})
    if expected != "Tpu" and jax.__version_info__ < (0, 11, 2):
        expected = "Reference"
        assert "needs JAX 0.11.2 or newer, and so Python 3.12" in caplog.text
    assert type(platform.kernels).__name__ == f"{expected}Kernels"
    assert platform.exact == (expected == "Hopper")
