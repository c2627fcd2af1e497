"""`specjax compile`, as far as it goes without an accelerator's compiler."""

import os
import re

import jax
import pytest

import specjax
from specjax import Engine, SpecjaxError
from specjax.cli.main import main
from specjax.core.arrays import size_in_bytes
from specjax.jobs.compile import compilers
from specjax.jobs.compile.chips import CHIPS
from specjax.jobs.compile.job import CompileJob
from tests.support.blocks import HEADS, RandomBlock
from tests.support.checkpoints import MINICPM, write_checkpoint
from tests.support.eagles import RandomEagle
from tests.support.engines import (
    lower_round,
    lowering_of,
)
from tests.support.quantized import BLOCK_FP8, GPTQ, SIZES, as_block_fp8, as_gptq, quantize_folder
from tests.support.shapes import DEEPSEEK_V3, EAGLE3_8B, LLAMA_8B, LLAMA_70B, write_config

SMALL = {"max_model_len": 100, "max_num_seqs": 1}
pytestmark = pytest.mark.usefixtures("no_compiler")


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(compilers, "targets", lambda *_: [])


def functions_of(text):
    return dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)(?=\n  func\.func|\Z)", text, re.DOTALL))


def count_runs(operation, functions, name="main"):
    """How often it runs, given that a function may be called many times."""
    body = functions[name]
    called = re.findall(r"call @([\w.]+)", body.replace("custom_call", ""))
    return body.count(operation) + sum(count_runs(operation, functions, each) for each in called)


def count_tpu_kernels(text):
    """The runs of attention, of the cache write and of the commit."""
    names = ("attend", "cache_write", "cache_move")
    return tuple(count_runs(f'kernel_name = "{name}"', functions_of(text)) for name in names)


@pytest.mark.long
@pytest.mark.parametrize(("platform", "count"), [("tpu-v5e", 4), ("tpu-v6e", 1), ("cuda", 1)])
def test_an_8b_round_with_eagle3_lowers_with_the_kernel_inside(tmp_path, platform, count):
    if platform == "cuda" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("The GPU kernel needs JAX 0.11.2")
    model, drafter = write_config(tmp_path / "m", LLAMA_8B), write_config(tmp_path / "d", EAGLE3_8B)
    options = {"tree": "dynamic:31:5", "tensor_parallel": count, "attention": "pallas"}
    plan = CompileJob(model, CHIPS[platform], {"drafter": drafter, **options})
    text = lower_round(plan.lowering, 4, 2048).program.as_text()
    # The target's layers; the drafter's four levels after the root; and its repair.
    attentions = 32 + 4 + 1
    if platform == "cuda":
        assert count_runs("@mosaic_gpu", functions_of(text)) >= 7 * attentions
        assert "dot_general" not in text
    else:
        assert count_tpu_kernels(text) == (attentions, attentions, 32)
    assert "callback" not in text


@pytest.mark.long
@pytest.mark.parametrize("kind", HEADS)
def test_a_block_drafter_lowers_with_the_kernel_inside(tmp_path, kind):
    model = write_config(tmp_path / "m", LLAMA_8B | {"num_hidden_layers": 2})
    layer = LLAMA_8B | {"num_hidden_layers": 3, "block_size": 8, "model_type": "qwen3"}
    own = HEADS[kind] | {"mask_token_id": 0, "target_layer_ids": [0], "attention_sink_bias": True}
    drafter = layer | {"architectures": ["DFlashDraftModel"], "dflash_config": own}
    options = {"drafter": write_config(tmp_path / "d", drafter), "tensor_parallel": 2}
    plan = CompileJob(
        model, CHIPS["tpu-v5e"], {"tree": "dynamic:7", "attention": "pallas", **options}
    )
    text = lower_round(plan.lowering, 4, 2048).program.as_text()
    # A drafter's layer writes its block and its context, and only the target's layers commit.
    assert count_tpu_kernels(text) == (2 + 3, 2 + 2 * 3, 2)


@pytest.mark.long
def test_70b_on_eight_chips_sums_twice_a_layer_and_gathers_only_logits(tmp_path):
    options = {"drafter": None, "tensor_parallel": 8}
    plan = CompileJob(write_config(tmp_path, LLAMA_70B), CHIPS["tpu-v6e"], options)
    assert size_in_bytes(plan.shard) == pytest.approx(70.55e9 * 2 / 8, rel=1e-3)
    text = lower_round(plan.lowering, 1, 2048).program.as_text()
    assert count_runs("stablehlo.all_reduce", functions_of(text)) == 2 * 80 + 1  # and the embedding
    assert re.findall(r"all_gather.* -> tensor<(\w+)>", text) == ["1x1x128256xf32"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "options", "weight_bytes"),
    [
        (LLAMA_70B, {"quantize": "int4"}, 70.6e9 * 4.5 / 8),
        (DEEPSEEK_V3, {"tensor_parallel": 16}, 1.1 * 683e9 / 16),
    ],
    ids=["Llama-3.3-70B in int4 on one", "DeepSeek-V3 in FP8 on 16"],
)
def test_quantised_weights_leave_an_h100_room_for_a_long_context(
    tmp_path, config, options, weight_bytes
):
    plan = CompileJob(write_config(tmp_path, config), CHIPS["cuda"], options)
    assert size_in_bytes(plan.shard) < weight_bytes
    held = size_in_bytes((plan.shard, plan.lowering.state_shapes))
    assert held < 0.9 * CHIPS["cuda"].memory
    assert plan.lowering.capacity.pages * plan.lowering.capacity.page_size > 64_000


def test_a_pipeline_reports_each_stages_memory_and_exchanges(tmp_path):
    model = write_config(tmp_path / "model", LLAMA_8B | {"num_hidden_layers": 7})
    layout = {"tensor_parallel": 2, "pipeline_parallel": 2, "attention": "xla"}
    report = specjax.compile(model, platform="tpu-v6e", drafter=None, **layout, **SMALL)
    first, last = report.stages
    assert (first.layers, last.layers) == (range(6), range(6, 7))
    assert first.weight_bytes == pytest.approx(6 * 218.1e6, rel=1e-3)
    assert last.weight_bytes == pytest.approx(218.1e6 + 2 * 525.3e6, rel=1e-3)
    layer_cache = 2 * 64 * 4 * 2 * 128 * 2  # two pages, with the spare one, of four KV heads
    assert first.cache_bytes == 6 * layer_cache
    assert layer_cache < last.cache_bytes < 1.1 * layer_cache  # with the table of sequences
    assert report.total_bytes == first.total_bytes
    first_text, last_text = str(report).split("On each chip of stage ")[1:]
    assert "12 x all_reduce" in first_text
    assert "to stage 1: 16.4 kB of activations\n" in first_text  # 4,096 numbers in float32
    assert "3 x all_reduce" in last_text  # with the embedding's
    assert "to stage 0: 16.4 kB of activations, and 0.0 kB of positions" in last_text


def test_layouts_that_fit_are_suggested_with_estimates(tmp_path, command_line, capsys):
    """A v5e has 17 GB, so this model of 16 GB needs two, to have room for a cache."""
    model = write_config(tmp_path, LLAMA_8B | {"num_hidden_layers": 36})
    report = specjax.compile(model, platform="tpu-v5e", chips=4, drafter=None)
    by_layout = {each.layout[:3]: each for each in report.layouts}
    assert by_layout.keys() == {(2, 2, 1), (4, 1, 1), (1, 2, 2), (1, 1, 4), (2, 1, 2)}
    rates = [each.tokens_per_second for each in report.layouts]
    assert rates == sorted(rates, reverse=True)
    # One sequence reads 16.8 GB for a token. Shards share that, and stages take turns.
    assert by_layout[1, 1, 4].tokens_per_second_alone == pytest.approx(819 / 16.8, rel=0.03)
    assert by_layout[4, 1, 1].tokens_per_second_alone == pytest.approx(4 * 819 / 16.8, rel=0.1)

    command = f"compile --model {model} --platform tpu-v5e --drafter none --chips"
    assert main(f"{command} 4 --pipeline-parallel 4".split()) == 0
    out = capsys.readouterr().out
    assert re.findall(r"^--.*?(?=  )", out, re.MULTILINE) == [by_layout[1, 1, 4].flags]
    assert "estimates, not measurements" in out
    assert main(f"{command} 1".split()) == 3
    assert "No layout fits" in capsys.readouterr().out
    for flags in ("0", "4 --tensor-parallel 3", "4 --dump programs", "4 --quantize int3"):
        assert main(f"{command} {flags}".split()) == 1


def test_the_command_dumps_every_program_and_reports(tmp_path, command_line, capsys):
    model = write_config(tmp_path / "model", LLAMA_8B | {"num_hidden_layers": 1})
    flags = "--platform tpu-v6e --drafter none --max-model-len 100 --max-num-seqs 1"
    assert main(f"compile --model {model} --dump {tmp_path / 'dump'} {flags}".split()) == 0
    round_name = "round-context101-batch1-nodes1"
    names = [
        "logprobs-batch1-nodes1",
        "prefill-context101-chunks1-rows101",
        "prefill-context101-rows101",
        "prompt-logprobs-rows101",
        round_name,
        "state",
    ]
    assert sorted(file.stem for file in (tmp_path / "dump").iterdir()) == [
        f"v6e-{name}" for name in names
    ]
    assert "tpu_custom_call" in (tmp_path / "dump" / f"v6e-{round_name}.mlir").read_text()
    out = capsys.readouterr().out
    # A layer has 218.1 million weights, and the embedding and the head 525.3 million each.
    assert re.search(r"weights +2.54 GB", out)
    assert re.search(rf"{round_name} +1.49 to 1.49 +0.9 to 0.9", out)
    assert "estimate is no measurement" in out
    assert "compiler is not installed" in out


def test_a_model_that_does_not_fit(tmp_path, command_line, capsys):
    flags = ["--platform", "tpu-v5e", "--tensor-parallel", "8"]
    assert main(["compile", "--model", str(write_config(tmp_path, LLAMA_70B)), *flags]) == 3
    assert re.search(r"does not fit.*17.6 GB on each device", capsys.readouterr().out)


@pytest.mark.parametrize("kind", ["eagle", "eagle3", "draft model", "experts", *HEADS])
def test_configs_alone_give_the_shapes_that_loading_does(deep, tiny, tmp_path, kind):
    model, drafter, options = deep, tiny, {"dtype": "float32", "quantize": "int8"}
    if kind == "experts":
        model = write_checkpoint(tmp_path, **MINICPM, num_experts=3, num_experts_per_tok=2)
    elif kind in HEADS:
        drafter = RandomBlock(deep, kind, attention_sink_bias=True).save(tmp_path)
    elif kind.startswith("eagle"):
        third = kind == "eagle3"
        reduced = {"draft_vocab_size": 100} if third else {}
        drafter = RandomEagle(deep, 3 if third else 1, **reduced).save(tmp_path)
    options |= {"drafter": drafter, "attention": "xla", **SMALL}
    loaded = lowering_of(Engine(model, **options)).models
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    planned = CompileJob(model, CHIPS["tpu-v5e"], options).lowering.models
    assert planned.drafter.name == loaded.drafter.name
    shapes = [[(x.shape, x.dtype) for x in jax.tree.leaves(each)] for each in (planned, loaded)]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(("config", "convert"), [(GPTQ, as_gptq), (BLOCK_FP8, as_block_fp8)])
def test_a_quantised_config_gives_the_shapes_that_loading_does(tmp_path, config, convert):
    floats = write_checkpoint(tmp_path / "floats", **SIZES)
    model = quantize_folder(floats, tmp_path / "quantised", config, convert)
    options = {"dtype": "float32", "drafter": None, "attention": "xla", **SMALL}
    loaded = lowering_of(Engine(model, **options)).models
    planned = CompileJob(model, CHIPS["tpu-v5e"], options).lowering.models
    shapes = [[(x.shape, x.dtype) for x in jax.tree.leaves(each)] for each in (planned, loaded)]
    assert shapes[0] == shapes[1]


QUANTISED = {"quantization_config": {"quant_method": "hqq"}}
LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"architectures": ["PEagleDraftModel"], "num_hidden_layers": 4}, "is a P-EAGLE drafter"),
        ({"ptd_token_id": 128002}, "is a P-EAGLE drafter"),
        ({"parallel_drafting": True}, "is a P-EAGLE drafter"),
        ({"eagle_config": {"parallel_draft_step": 4}}, "parallel draft heads"),
        ({"architectures": ["LlamaForCausalLMEagle4"]}, "is an EAGLE-4 drafter"),
        ({"efficient_lm_head_config": {"type": "low_rank"}}, "is an EAGLE-4 drafter"),
        ({"architectures": ["DSparkDraftModel"], "dflash_config": LATENT}, "latent attention"),
        ({"architectures": ["QwenDFlareDraftModel"], "dflash_config": {"a": 1}}, "is a DFlare"),
        ({"architectures": ["MedusaModel"]}, "no drafter that specjax knows.*'MedusaModel'"),
        ({"architectures": ["PEagleDraftModel"], **QUANTISED}, "is a P-EAGLE drafter"),
        ({"architectures": ["MedusaModel"], **QUANTISED}, "no drafter that specjax knows"),
        (QUANTISED, "quantisation 'hqq'"),
    ],
    ids=str,
)
def test_a_drafter_that_would_not_load_is_refused_for_its_true_cause(tmp_path, stated, message):
    model = write_config(tmp_path / "model", LLAMA_8B | {"num_hidden_layers": 8})
    drafter = write_config(tmp_path / "drafter", EAGLE3_8B | stated)
    with pytest.raises(SpecjaxError, match=message):
        specjax.compile(model, drafter=drafter, platform="tpu-v5e", **SMALL)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA_8B | QUANTISED, "quantisation 'hqq'"),
        (
            LLAMA_8B | QUANTISED | {"architectures": ["JambaForCausalLM"]},
            "architecture .* not supported",
        ),
        (EAGLE3_8B | {"architectures": ["LlamaForCausalLM"]}, "as the drafter"),
        (EAGLE3_8B | {"architectures": ["LlamaForCausalLMEagle3"]}, "as the drafter"),
    ],
    ids=["quantised", "unsupported too", "the original EAGLE-3", "SpecForge's EAGLE-3"],
)
def test_a_model_is_refused_for_its_true_cause(tmp_path, config, message):
    with pytest.raises(SpecjaxError, match=message):
        specjax.compile(write_config(tmp_path, config), platform="tpu-v5e", **SMALL)


def test_libtpu_would_be_told_to_ask_no_server(tiny, monkeypatch):
    def targets(*_):
        raise SpecjaxError(f"skip={os.environ['TPU_SKIP_MDS_QUERY']}")

    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    monkeypatch.setattr(compilers, "targets", targets)
    with pytest.raises(SpecjaxError, match="skip=1"):
        specjax.compile(tiny, platform="tpu-v5e")
    assert "TPU_SKIP_MDS_QUERY" not in os.environ


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"platform": "tpu"}, "tpu-v5e"),
        ({"tensor_parallel": 0}, "tensor_parallel"),
        ({"temperature": 1}, "temperature"),
        ({"attention": "interpret-tpu"}, "'auto', 'xla', 'pallas'"),
        ({"attention": "pallas"}, "not 12"),
    ],
)
def test_bad_options(tiny, options, reason):
    with pytest.raises(SpecjaxError, match=reason):
        specjax.compile(tiny, **{"platform": "tpu-v5e"} | options)


@pytest.mark.parametrize(
    ("model", "count", "name"),
    [
        ("v5e", 1, "v5e:2x2"),
        ("v6e", 8, "v6e:2x4"),
        ("v6e", 12, "v6e:4x4"),
        ("v5p", 4, "v5p:2x2x1"),
        ("tpu7x", 16, "tpu7x:2x2x4"),
    ],
)
def test_a_tpu_slice_has_the_axes_of_its_generation(model, count, name):
    assert compilers.tpu_topology(model, count) == name
