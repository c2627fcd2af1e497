"""Work for a process that has the devices for a pipeline."""

import os
import shutil
import tempfile
from unittest import mock

import jax
import pytest
from safetensors.numpy import load_file

from specjax import Engine, Request, SpecjaxError
from specjax.ops.lowering import Lowered
from tests.support.engines import core_of, lowering_of
from tests.support.meshes import PROMPTS, answers, most_on_a_device
from tests.support.passes import one_bucket
from tests.support.updates import check_update, compilations, is_queries_or_one_expert


def holdings(model, **layout):
    """For each stage: its devices, the layers that it has, those with a cache, and its bytes."""
    engine = Engine(model, drafter=None, max_num_seqs=2, **layout)
    runner = core_of(engine).runner
    caches = [*getattr(runner, "caches", ()), runner.state.kv_cache]
    found = []
    for models, cache in zip(lowering_of(engine).stage_models, caches, strict=True):
        arrays = jax.tree.leaves((models, cache))
        found.append(
            {
                "devices": sorted({device.id for array in arrays for device in array.devices()}),
                "layers": [n for n, layer in enumerate(models.target.layers) if layer],
                "caches": [n for n, each in enumerate(cache) if each is not None],
                "bytes": most_on_a_device(models),
            }
        )
    return found


def details(model, **options):
    """Log-probabilities and traces, and whether anything was compiled after the warm-up."""
    platform = one_bucket("cpu", mixed=True)
    engine = Engine(model, platform=platform, max_num_seqs=4, max_model_len=128, **options)
    engine.warmup()
    shared = {"max_new_tokens": 12, "ignore_eos": True, "seed": 1, "temperature": 0.8}
    with compilations() as compiled:
        scored = engine.generate(PROMPTS, logprobs=2, prompt_logprobs=1, **shared)
    traced = engine.generate([Request(PROMPTS[0], trace=True), PROMPTS[1]], **shared)[0]
    return [(each.logprobs, each.prompt_logprobs) for each in scored], traced.trace, compiled


def update_one_expert(model, folder, **options):
    check_update(model, folder, is_queries_or_one_expert, **options)


def update_under_both_names(model, **layout):
    engine = Engine(model, drafter=None, platform=one_bucket("cpu"), **layout)
    table = 2 * load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    engine.update_weights({"model.embed_tokens.weight": table, "lm_head.weight": table})
    with pytest.raises(SpecjaxError, match="differ"):
        engine.update_weights({"model.embed_tokens.weight": table, "lm_head.weight": -table})


def measured_reading(model, drafter, **layout):
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
        engine = Engine(model, drafter=drafter, platform=one_bucket("cpu"), **layout)
    return [each.summary for each in lowering_of(engine).models.drafter.measurements]


def start_three_times(home, model, **options):
    """How many programs each start compiles, and its answers. Each host has its own cache folder.

    Before the third start, the second host loses its folder.
    """
    folder = str(home / str(jax.process_index()))
    lower = Lowered.compile
    compiled = []

    def counted(lowered):
        compiled[-1] += not lowered.platform.devices.is_remote
        return lower(lowered)

    usual = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", folder)
    found = []
    with (
        mock.patch.dict(os.environ, SPECJAX_STORE_PROGRAMS="1"),
        mock.patch.object(Lowered, "compile", counted),
    ):
        for start in range(3):
            if start == 2 and jax.process_index() == 1:
                shutil.rmtree(folder)
            compiled.append(0)
            found.append(answers(model, tokens=4, **options))
    jax.config.update("jax_compilation_cache_dir", usual)
    return compiled, found
