"""`update_weights` leaves an engine as if it had loaded the new weights."""

import dataclasses
import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import policy_gradient
from specjax import Draft, Engine, SpecjaxError
from specjax.checkpoints.tensors import EMBEDDING, HEAD, StoredTensor
from specjax.core.parallel.tensor_parallel import TensorParallel
from specjax.core.quantized import QUANTIZE
from specjax.models.loading.stored_weights import StoredWeights
from specjax.ops.platforms.select import choose_platform
from tests.support.checkpoints import edit_json, edit_tensors, write_adapter, write_checkpoint
from tests.support.eagles import TOKENS, RandomEagle
from tests.support.families import in_ci, write_by_transformers, write_family
from tests.support.gemma4 import write_gemma4
from tests.support.mtps import write_mtp_model
from tests.support.parse import write_parse
from tests.support.passes import one_bucket, random_text
from tests.support.quantized import GPTQ, SIZES, as_gptq, quantize_folder
from tests.support.qwen3_5 import write_qwen3_5
from tests.support.updates import (
    bits_of,
    check_update,
    compilations,
    is_queries_or_one_expert,
    tensors_of,
    trained,
)

OPTIONS = {"max_new_tokens": 30, "ignore_eos": True, "temperature": 0.7, "seed": 1, "logprobs": 1}
PROMPT = random_text(70)
NORM = "model.norm.weight"


def recycling(model):
    return Engine(model, num_speculative_tokens=3, max_num_seqs=1, platform=one_bucket("cpu"))


def test_answers_are_a_new_engines_and_nothing_compiles(tiny, tmp_path):
    folder = tmp_path / "trained"
    changed = trained(tiny, folder)
    engine = recycling(tiny)
    with compilations() as events:
        old = engine.generate(PROMPT, **OPTIONS)
    new = recycling(folder).generate(PROMPT, **OPTIONS)
    assert events
    assert new.token_ids != old.token_ids

    as_jax = jax.device_put(changed)
    for weights, expected in ((as_jax, new), (tiny, old), (changed, new), (str(folder), new)):
        with compilations() as events:
            engine.update_weights(weights)
            result = engine.generate(PROMPT, **OPTIONS)
        assert events == []
        assert (result.token_ids, result.logprobs) == (expected.token_ids, expected.logprobs)
        assert (result.stats.shared_tokens, result.stats.rounds) == (0, expected.stats.rounds)


def test_an_unfinished_answer_goes_on_under_the_new_weights(tiny, tmp_path):
    changed = trained(tiny, tmp_path / "trained")
    engine = recycling(tiny)
    engine.add_request(PROMPT, **OPTIONS)
    begun = [token for _ in range(6) for piece in engine.step() for token in piece.token_ids]
    engine.update_weights(changed)
    while engine.has_unfinished_requests():
        pieces = engine.step()
    rest = engine.generate(PROMPT + begun, **OPTIONS | {"max_new_tokens": 30 - len(begun)})
    assert begun
    assert pieces[-1].result.token_ids == begun + rest.token_ids


@pytest.mark.parametrize("name", in_ci("qwen3-next", "deepseek-v3", "gpt-oss", "gemma3"))
def test_each_family(tmp_path, name):
    model = write_family(tmp_path / "model", name)
    check_update(model, tmp_path / "trained", drafter=None).update_weights(model)


@pytest.mark.parametrize("write", [write_qwen3_5, write_gemma4, write_parse])
def test_checkpoints_whose_tensors_are_cut_up(tmp_path, write):
    write(tmp_path / "model")
    check_update(tmp_path / "model", tmp_path / "trained", drafter=None)


@pytest.mark.parametrize(
    ("platform", "quantize"),
    [
        *(("cpu", quantize) for quantize in (None, "int8", "int4", "fp8")),
        ("reference", None),
        pytest.param("reference", "int4", marks=pytest.mark.long),
    ],
)
def test_some_rows_of_a_fused_matrix(tmp_path, platform, quantize):
    model = write_family(tmp_path / "model", "qwen3-moe", attention_bias=True)
    options = {"platform": platform, "quantize": quantize, "dtype": "bfloat16", "drafter": None}
    check_update(model, tmp_path / "trained", is_queries_or_one_expert, jnp.asarray, **options)


@pytest.mark.parametrize("kind", ["cheap head", "reduced head", "mtp"])
def test_a_drafters_copies_follow(tiny, deep, tmp_path, kind):
    if kind == "mtp":
        model = tmp_path / "model"
        write_mtp_model(model, "MiMo")
        drafter = Draft("mtp", head_tokens=100)
    elif kind == "cheap head":
        model = tiny
        drafter = Draft(RandomEagle(tiny, 1).save(tmp_path / "eagle"), head_quantize="int8")
    else:
        model = deep
        eagle = RandomEagle(deep, 3, meant={"taps": [2, 4, 5], "tokens": TOKENS})
        drafter = Draft(
            eagle.save(tmp_path / "eagle", draft_vocab_size=len(TOKENS)), taps=[2, 4, 5]
        )
    check_update(model, tmp_path / "trained", drafter=drafter)


def test_an_adapter_is_merged_into_the_new_weights(tiny, tmp_path):
    check_update(tiny, tmp_path / "trained", lora=write_adapter(tmp_path), drafter=None)


def test_a_tied_matrix_under_either_name_or_both(tmp_path):
    model = write_checkpoint(tmp_path / "model", tie_word_embeddings=True)
    table = trained(model, tmp_path / "trained", EMBEDDING.__eq__)[EMBEDDING]
    expected = bits_of(Engine(tmp_path / "trained"))
    engine = Engine(model)
    for weights in ({HEAD: table}, {HEAD: table, EMBEDDING: table.copy()}):
        engine.update_weights(model)
        engine.update_weights(weights)
        assert bits_of(engine) == expected
    with pytest.raises(SpecjaxError, match="values differ"):
        engine.update_weights({HEAD: table, EMBEDDING: table + 1})


def aligned(values):
    """A copy that JAX could adopt as it is."""
    block = np.empty(values.size + 16, np.float32)
    start = -block.ctypes.data % 64 // 4
    block[start : start + values.size] = values.ravel()
    return block[start : start + values.size].reshape(values.shape)


@pytest.mark.parametrize("platform", ["cpu", "reference"])
def test_the_engine_shares_no_memory_with_the_trainer(tiny, platform):
    engine = Engine(tiny, platform=platform, drafter=None)
    expected = bits_of(engine)
    for convert, spoil in ((jnp.array, lambda x: x.delete()), (aligned, lambda x: x.fill(0))):
        weights = {name: convert(values) for name, values in tensors_of(tiny).items()}
        engine.update_weights(weights)
        for values in weights.values():
            spoil(values)
        assert bits_of(engine) == expected


def test_bad_weights_leave_the_old_ones_whole(tiny, tmp_path):
    engine = Engine(tiny)
    expected = bits_of(engine)
    good = trained(tiny, tmp_path / "trained")
    deleted = jnp.array(good[NORM])
    deleted.delete()
    lacking = shutil.copytree(tiny, tmp_path / "lacking")
    edit_tensors(lacking, lambda tensors: tensors.pop(NORM))
    edit_json(tmp_path / "trained/config.json", rope_theta=77)
    for weights, reason in [
        (good | {"model.nrom.weight": good[NORM]}, "no tensors named 'model.nrom.weight'"),
        (good | {HEAD: good[HEAD].T}, r"has shape \(72, 259\)"),
        (good | {NORM: good[NORM].tolist()}, "must be an array"),
        (good | {NORM: good[NORM].astype(np.int8)}, "must hold floats"),
        (good | {NORM: deleted}, "donated"),
        (list(good.values()), "a mapping"),
        (tmp_path / "absent", "not a folder"),
        (lacking, "lacks 'model.norm.weight'"),
        (tmp_path / "trained", "another model"),
    ]:
        with pytest.raises(SpecjaxError, match=reason):
            engine.update_weights(weights)
    assert bits_of(engine) == expected


def test_a_failure_half_way_leaves_them_whole_too(tiny, tmp_path, monkeypatch):
    def fail_at_the_last_norm(self, parts, axis):
        if NORM in parts:
            raise MemoryError
        return vector(self, parts, axis)

    engine = Engine(tiny)
    expected = bits_of(engine)
    vector = StoredWeights.vector
    monkeypatch.setattr(StoredWeights, "vector", fail_at_the_last_norm)
    with pytest.raises(MemoryError):
        engine.update_weights(trained(tiny, tmp_path / "trained"))
    assert bits_of(engine) == expected


def test_a_quantised_checkpoint_takes_only_its_own_format(tmp_path):
    floats = [write_checkpoint(tmp_path / str(seed), seed=seed, **SIZES) for seed in (0, 1)]
    old, new = (quantize_folder(f, tmp_path / f"gptq{f.name}", GPTQ, as_gptq) for f in floats)
    engine = Engine(old)
    with pytest.raises(SpecjaxError, match="held as int4"):
        engine.update_weights(tensors_of(floats[1]))
    engine.update_weights(new)
    assert bits_of(engine) == bits_of(Engine(new))


@pytest.mark.parametrize("quantize", [None, *QUANTIZE])
@pytest.mark.parametrize("axes", [("embed", "embed"), ("mlp", "embed"), ("embed", "mlp")])
def test_arrays_on_a_device_are_never_read_by_the_host(quantize, axes):
    """They are tracers here, which cannot be read."""

    def place(make_shard, degree):
        return [make_shard(shard) for shard in range(degree)]

    devices = SimpleNamespace(place=place, local=jax.devices())
    platform = choose_platform("reference")
    platform = dataclasses.replace(platform, devices=devices, tp=TensorParallel(2, 2))

    def matrix(array):
        tensor = StoredTensor(array.shape, "F32", lambda: array)
        tensors = {"a": tensor[:64], "b": tensor.transposed().rows(np.arange(64))}
        weights = StoredWeights(tensors, platform, np.dtype(jnp.bfloat16), QUANTIZE.get(quantize))
        return weights.matrix({"a": 64, "b": 64}, 128, axes)

    shards = jax.eval_shape(matrix, jax.ShapeDtypeStruct((128, 128), np.float32))
    assert sum(shard.shape[0] * shard.shape[1] for shard in shards) == 128 * 128


@pytest.mark.torch
@pytest.mark.parametrize("name", in_ci("granite", "qwen3-moe", "mixtral", "deepseek-v3"))
def test_a_state_dict_of_pytorch(tmp_path, name):
    """transformers saves experts one by one, but holds them in stacks."""
    import torch

    model = write_by_transformers(tmp_path / "old", name, tie_word_embeddings=True)
    engine = Engine(tmp_path / "old", dtype="bfloat16", drafter=None)
    model = model.to(torch.bfloat16)
    for parameter in model.parameters():
        parameter.mul_(1.5)
    model.requires_grad_(True).save_pretrained(tmp_path / "new")
    expected = bits_of(Engine(tmp_path / "new", drafter=None))
    for weights in (
        model.state_dict(),
        iter(model.state_dict(keep_vars=True).items()),
        tmp_path / "new",
    ):
        engine.update_weights(tmp_path / "old")
        engine.update_weights(weights)
        assert bits_of(engine) == expected


@pytest.mark.long
def test_the_example_learns_and_its_sampler_agrees_with_its_trainer(few_programs):
    progress = list(policy_gradient.train(steps=12))
    assert progress[0].reward < 0.2 < 0.6 < progress[-1].reward
    assert max(each.logprob_gap for each in progress) < 1e-4
    assert progress[-1].tokens_per_round > 1.5
