"""The settings of vLLM's old loader take effect, or are refused."""

import shutil
import tomllib
from importlib import metadata
from pathlib import Path

import jax
import pytest
from packaging.requirements import Requirement

import specjax
from specjax import Engine, SpecjaxError
from specjax.engine.runner.programs import Programs
from specjax.ops.platforms.plugins import resolve_platform_options
from specjax_neuron import cores
from tests.support.checkpoints import edit_tensors, prefixed
from tests.support.engines import (
    lowering_of,
)
from tests.support.neuron import ON_HOST, TREE


@pytest.fixture
def start(tiny, monkeypatch, no_compilation):
    monkeypatch.setattr(Programs, "compile_all", lambda *arguments: None)

    def start(override=None, own=None, **options):
        own = {"override_neuron_config": override} | (own or {})
        return Engine(tiny, platform_options=own, **{"platform": "neuron-sim"} | options)

    return start


def held_types(engine):
    lowering = lowering_of(engine)
    matrix, pool = lowering.models.target.head.weight, lowering.state_shapes.kv_cache[0]
    return matrix.values.dtype.name, matrix.dtype.name, pool.entries.dtype.name


def test_overrides_take_effect(start):
    engine = start(
        {
            "quant": {"quant_dtype": "s8", "dequant_dtype": "bf16"},
            "kv_cache_quant": {"quant_dtype": "s8"},
            "continuous_batching": {"batch_size_for_shared_caches": 7, "max_model_len": 90},
            "on_device_generation": {"do_sample": True, "top_p": 0.5, "dynamic": True},
            "attention_layout": "BSH",
            "collectives_layout": "BSH",
            "fuse_qkv": True,
        }
    )
    assert held_types(engine) == ("int8", "bfloat16", "int8")
    assert (engine.seats, engine.max_model_len) == (7, 90)
    (usual, own), _ = engine.prepare(["Hi", specjax.Request("Hi", top_p=0.9)], {}, "a test")
    assert (usual.params.temperature, usual.params.top_k, usual.params.top_p) == (1, 50, 0.5)
    assert own.params.top_p == 0.9


def test_empty_sections_keep_the_defaults(start):
    keys = "quant", "kv_cache_quant", "continuous_batching", "on_device_generation", "sparse_attn"
    engine = start({key: {} for key in keys})
    assert held_types(engine) == ("float32",) * 3
    assert engine.kernels == "Neuron programs simulated on the CPU"


def test_sampling_moves_to_the_host(start, monkeypatch):
    assert start(own=ON_HOST).kernels.endswith("sampling on the host")
    monkeypatch.setenv("NEURON_ON_DEVICE_SAMPLING_DISABLED", "1")
    assert start({"on_device_generation": {}}).kernels.endswith("sampling on the host")


def test_settling_twice_is_as_once():
    override = {"quant": {"quant_dtype": "s8"}, "on_device_generation": {"max_length": 50}}
    own = {"override_neuron_config": override, "speculative_token_tree": TREE}
    once = resolve_platform_options(
        {"platform": "neuron", "platform_options": own, "dtype": "auto"}
    )
    assert (once["dtype"], once["max_model_len"], once["tree"]) == ("float32", 50, TREE)
    assert resolve_platform_options(once) == once
    assert override["on_device_generation"] == {"max_length": 50}


@pytest.mark.parametrize(
    ("name", "meant"), [("half", "float16"), ("float", "float32"), ("torch.bfloat16", "bfloat16")]
)
def test_dtype_names(start, name, meant):
    assert held_types(start(dtype=name))[0] == meant


@pytest.mark.parametrize("tree", [TREE, "[(0,), (1,), (2,), (0, 0), (0, 1), (1, 0), (0, 0, 0)]"])
def test_both_notations_of_a_tree(start, tree):
    engine = start(own={"speculative_token_tree": tree}, num_speculative_tokens=4)
    assert [s.parents for s in lowering_of(engine).shapes.shapes] == [(0, 0, 0, 0, 1, 1, 2, 4)]


def test_is_eagle_tells_a_drafter_that_is_saved_as_a_model(start, eagle, tmp_path):
    def rename(tensors):
        renamed = prefixed("model.", tensors)
        tensors.clear()
        tensors.update(renamed)

    edit_tensors(shutil.copytree(eagle, tmp_path / "eagle"), rename)
    assert start(drafter=tmp_path / "eagle").drafter == "eagle"


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("quant", "must be a dictionary"),
        ({"qaunt": {}}, "Did you mean 'quant'"),
        ({"sparse_attn": {"attn_type": "window"}}, "would change the answer"),
        ({"attention_layout": "HSB"}, "give 'BSH'"),
        ({"weight_tiling": True}, "the compiler chooses"),
        ({"quant": {"quant_dtype": "f8e4m3fn"}}, "int8 only"),
        ({"quant": {"dequant_dtype": "f16"}}, "asks for dtype='float16', but that is set"),
        ({"quant": True}, "quant must be a dictionary"),
        ({"kv_cache_quant": {"quant_dtype": "f8e4m3fn"}}, "s8, f16 or bf16"),
        ({"kv_cache_quant": {"dequant_dtype": "f32"}}, "read as bfloat16"),
        ({"continuous_batching": False}, "always on"),
        ({"continuous_batching": {"max_num_seqs": 0}}, "max_num_seqs must be"),
        ({"on_device_generation": {"top_p": 2}}, "top_p must be"),
        ({"on_device_generation": {"temperature": 0.5}}, "do_sample is not True"),
        ({"on_device_generation": {"global_top_k": 256}}, "whole vocabulary"),
        ({"on_device_generation": {"eos_token_id": 259}}, "from 0 to 258"),
    ],
    ids=str,
)
def test_a_bad_override(start, override, reason):
    with pytest.raises(SpecjaxError, match=reason):
        start(override, dtype="float32")


@pytest.mark.parametrize(
    ("own", "options", "reason"),
    [
        ({"quant": {}}, {}, "is a key of override_neuron_config"),
        ({"token_gen_bucket": [8]}, {}, "Did you mean 'token_gen_buckets'"),
        ({"token_gen_buckets": 8}, {}, "token_gen_buckets must list"),
        ({"token_gen_buckets": list(range(2, 99))}, {}, "the limit is 64"),
        ({"token_gen_buckets": [32]}, {"max_model_len": 33}, "largest bucket .* holds 32"),
        ({"speculative_token_tree": "{0: [2]}"}, {}, "tree is invalid"),
        ({"speculative_token_tree": TREE}, {"tree": TREE}, "Give one"),
        ({"speculative_token_tree": TREE}, {"num_speculative_tokens": 5}, "7 tokens in 3 levels"),
        ({"speculative_token_tree": "dynamic:7"}, {}, "is a static tree"),
        ({}, {"speculative_token_tree": TREE}, "to the platform: platform_options="),
        ({}, {"attention": "pallas"}, "only XLA's attention"),
        ({}, {"tensor_parallel": 2}, "JAX_NUM_CPU_DEVICES=2"),
        ({}, {"platform": "cpu"}, "has no options of its own"),
    ],
    ids=str,
)
def test_a_bad_option(start, own, options, reason):
    jax.devices()
    with pytest.raises(SpecjaxError, match=reason):
        start(own=own, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("NEURON_CONTEXT_LENGTH_BUCKETS", bad) for bad in ("128;256", "0", "1.5", "9" * 5000)),
        ("NEURON_TOKEN_GEN_BUCKETS", "64,-1"),
        ("NEURON_RUN_TRIVIAL_COMPUTATION_ON_CPU", "1"),
        ("NEURON_ON_DEVICE_SAMPLING_DISABLED", "yes"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_variable_is_named(start, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(SpecjaxError, match=name):
        start()


def test_commands_refuse_what_they_cannot_honour(tiny, tmp_path, no_compilation):
    with pytest.raises(SpecjaxError, match="asks for a tree, but this command"):
        specjax.bench(
            tiny, platform="neuron-sim", platform_options={"speculative_token_tree": TREE}
        )
    with pytest.raises(SpecjaxError, match="Training needs operations"):
        specjax.train(tiny, tmp_path, platform="neuron-sim")


@pytest.mark.parametrize("version", [None, "1.0"])
def test_without_the_plugin_there_is_an_install_command(start, monkeypatch, version):
    def installed(name):
        if version is None:
            raise metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(cores.metadata, "version", installed)
    with pytest.raises(SpecjaxError, match=r"pip install 'jax-neuronx\[stable\]>=0.10.2' --extra"):
        start(platform="neuron")


def test_neuron_is_chosen_where_it_is_the_default_back_end(start, monkeypatch):
    monkeypatch.setattr(cores, "first_core", cores.host_device)
    monkeypatch.setattr(jax, "default_backend", lambda: "neuron")
    assert start(platform="auto").kernels.startswith("Neuron programs on ")


PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def specifiers(requirements):
    return {each.name: each.specifier for each in map(Requirement, requirements)}


def test_the_extra_keeps_out_the_placeholders():
    wanted = specifiers(PROJECT["optional-dependencies"]["neuron"])
    assert "0.0.0" not in wanted["jax-neuronx"]
    assert "1.0" not in wanted["libneuronxla"]


def test_no_plugin_is_installed_that_stops_below_our_jax():
    jax_versions = specifiers(PROJECT["dependencies"])["jax"]
    (floor,) = (each for each in jax_versions if each.operator == ">=")
    wanted = specifiers(PROJECT["optional-dependencies"]["neuron"])["jax-neuronx"]
    assert wanted == str(floor)
    assert f"'jax-neuronx[stable]{floor}'" in cores.INSTALL
    assert "0.10.0.1.0.14198" not in wanted  # of Neuron 2.33, which stops at JAX 0.10.0
    assert "0.11.2.1.0.1" in wanted
