"""The check of operations, and `specjax compile`, which applies it. Nothing here is compiled."""

import re
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jaxlib.xla_client import XlaComputation

import specjax
from specjax import Engine, SpecjaxError
from specjax.cli.main import main
from specjax.drafters.ngram import NgramDrafter
from specjax.engine.runner.programs import Programs
from specjax.ops.lowering import Lowered
from specjax_neuron.operations import unsupported
from tests.support.blocks import CONVOLVED, RandomBlock
from tests.support.checkpoints import MINICPM, write_checkpoint
from tests.support.engines import (
    core_of,
)
from tests.support.gemma4 import write_pair
from tests.support.mtps import write_mtp_model
from tests.support.neuron import BUCKETS, TREE
from tests.support.qwen3_5 import write_qwen3_5

SMALL = {"max_model_len": 40, "max_num_seqs": 2}
FAULTS = {
    "'sort'": lambda x, i: jnp.sort(x),
    "'case' (a conditional)": lambda x, i: lax.cond(i > 0, jnp.sin, jnp.cos, x),
    "'while' whose length": lambda x, i: lax.fori_loop(0, i, lambda _, y: y * 2, x),
    "'while' whose": lambda x, i: lax.while_loop(lambda y: y < 9, lambda y: y + 1, i),
    "'reduce' over several": lambda x, i: x.argmax(),
    "'reduce' with 'or'": lambda x, i: (x > 0).any(),
    "a random generator": lambda x, i: lax.rng_bit_generator(jnp.zeros(4, jnp.uint32), (2,))[1],
    "the type i16": lambda x, i: i.astype(jnp.int16),
    "the type ui16": lambda x, i: x.astype(jnp.bfloat16).view(jnp.uint16),
    "'xor'": lambda x, i: i ^ 5,
    "a callback": lambda x, i: jax.pure_callback(np.sin, x, x),
    "'constant' that is infinite": lambda x, i: jnp.where(x > 0, x, -jnp.inf),
    "that is infinite": lambda x, i: x + np.triu(np.full((8, 8), -np.inf, np.float32)),
    "is infinite": lambda x, i: x + np.triu(np.full((40, 8), np.inf, jnp.bfloat16)),
    "that is dilated": lambda x, i: lax.reduce_window(x, 0.0, lax.add, (2,), None, "VALID", (2,)),
    "'scatter' with 'sine'": lambda x, i: x.at[jnp.full(2, i)].apply(jnp.sin),
    "'convert' of a fraction": lambda x, i: x.astype(jnp.int32),
    "'dot_general' of integers": lambda x, i: jnp.full(3, i) @ jnp.full(3, i),
    "'scatter' of integers": lambda x, i: jnp.zeros(9, jnp.int32).at[jnp.full(2, i)].add(1),
    "at a variable index": lambda x, i: lax.dynamic_update_slice(x, x[:1], (i,)),
    "'gather' of slices": lambda x, i: jax.vmap(lambda j: lax.dynamic_slice(x, (j,), (2,)))(
        jnp.full(3, i)
    ),
}


def faults(function):
    return " ".join(unsupported(jax.jit(function).lower(np.ones(8, np.float32), np.int32(1))))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(fault):
    assert fault in faults(FAULTS[fault])


def test_64_bit_types_are_faults():
    with jax.enable_x64(True):
        assert "the type i64" in faults(lambda x, i: i.astype(jnp.int64))
        assert "the type f64" in faults(lambda x, i: x.astype(jnp.float64))


def test_what_is_documented_passes():
    assert not faults(lambda x, i: lax.fori_loop(0, 5, lambda n, y: y * n + y.max(), x))
    assert not faults(lambda x, i: jnp.floor(x).astype(jnp.int32).at[jnp.full(2, i)].set(1))
    assert not faults(lambda x, i: lax.dynamic_slice(x, (i,), (2,)))
    assert not faults(lambda x, i: x.cumsum() + np.tri(40, 8, dtype=np.float32) * -1e30)


def test_an_engine_refuses_a_drafter_that_sorts_before_it_compiles(tiny, monkeypatch):
    class Sorting(NgramDrafter):
        def propose(self, state, context):
            tree = context.tree(jnp.sort(context.sequences.tokens)[:, -1:])
            return super().propose(state, context)[0]._replace(tree=tree), state

    monkeypatch.setattr(Lowered, "compile", lambda *_: pytest.fail("A program was compiled"))
    with pytest.raises(SpecjaxError, match=r"round-context42-batch2-nodes2 cannot run .* 'sort'"):
        Engine(tiny, platform="neuron-sim", drafter=Sorting(), num_speculative_tokens=1, **SMALL)


@pytest.mark.parametrize("call", [jax.debug.print, partial(io_callback, print, None)])
def test_a_callback_is_refused_where_jax_cannot_lower_it(tiny, call):
    class Talkative(NgramDrafter):
        def propose(self, state, context):
            call("{}" if call is jax.debug.print else 0, context.sequences.roots)
            return super().propose(state, context)

    with pytest.raises(SpecjaxError, match=r"cannot run on this platform, since it has a callback"):
        specjax.compile(tiny, platform="neuron", drafter=Talkative(), tree=TREE, **SMALL)


@pytest.mark.parametrize(("dtype", "name"), [("bfloat16", "bf16"), ("float16", "f16")])
def test_a_16_bit_cache_keeps_to_the_listed_types_and_operators(tiny, tmp_path, dtype, name):
    options = {"drafter": "ngram", "num_speculative_tokens": 2, "kv_dtype": dtype, **SMALL}
    assert specjax.compile(tiny, platform="neuron", dump=tmp_path, **options).checked
    (state,) = tmp_path.glob("*-state.mlir")
    assert f"x{name}>" in state.read_text()
    for program in tmp_path.glob("*.mlir"):
        assert not re.search(r"i16>|stablehlo\.dynamic_slice", program.read_text())


def test_a_recurrent_model_is_refused(tmp_path):
    with pytest.raises(SpecjaxError, match="triangular_solve"):
        specjax.compile(write_qwen3_5(tmp_path), platform="neuron", drafter=None, **SMALL)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["recycle", "lilicorr", "dspark", "glm", "gemma4", "experts"])
def test_other_drafters_and_targets_pass(tiny, tmp_path, kind):
    model, options = tiny, {"tree": "dynamic:3"}
    if kind in ("lilicorr", "dspark"):
        options["drafter"] = RandomBlock(tiny, kind, **CONVOLVED).save(tmp_path)
    elif kind == "glm":
        model, options = write_mtp_model(tmp_path, "Glm4Moe"), {"acceptance": "rejection"}
    elif kind == "gemma4":
        model, options = write_pair(tmp_path / "model"), {"acceptance": "block"}
    elif kind == "experts":
        model = write_checkpoint(tmp_path, **MINICPM, num_experts=3, num_experts_per_tok=2)
        options = {"drafter": None, "dtype": "bf16", "quantize": "int8", "kv_dtype": "int8"}
    assert specjax.compile(model, platform="neuron", **SMALL, **options).checked


@pytest.mark.long
def test_parallel_experts_pass(tmp_path):
    model = write_checkpoint(tmp_path, **MINICPM, num_experts=4, num_experts_per_tok=2)
    options = {"drafter": None, "tensor_parallel": 2, "expert_parallel": True}
    assert specjax.compile(model, platform="neuron", **SMALL, **options).checked


def test_the_command_dumps_the_programs_that_are_simulated(
    tiny, eagle, tmp_path, monkeypatch, command_line, capsys
):
    monkeypatch.setenv("NEURON_CONTEXT_LENGTH_BUCKETS", " 40,,16, ")
    monkeypatch.setenv("NEURON_TOKEN_GEN_BUCKETS", "64,24")
    monkeypatch.setenv("PATH", "")
    flags = ["--model", tiny, "--drafter", eagle, "--tree", TREE, "--dump", tmp_path]
    flags += ["--dtype", "float32"]
    assert main(["compile", "--platform", "neuron", *map(str, flags)]) == 0
    assert "Every operation is on" in capsys.readouterr().out
    names = ["logprobs-batch4-nodes8"]
    names += [f"prefill-context{rows + 8}-rows{rows}" for rows in (16, 40, 64)]
    names += [f"prompt-logprobs-rows{rows}" for rows in (16, 40, 64)]
    names += [f"round-context{length + 8}-batch4-nodes8" for length in (24, 64)] + ["state"]
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        f"trn2-{name}.{kind}" for name in names for kind in ("hlo", "mlir")
    ]

    def work(text):
        functions = dict(re.findall(r"func \w+ @([\w.]+)(.*?)(?=\n  func\.|\Z)", text, re.DOTALL))

        def inlined(name):
            found = re.findall(r"stablehlo\.(\w+).*?(tensor<\w+>)$", functions[name], re.MULTILINE)
            for callee in re.findall(r"\bcall @([\w.]+)", functions[name]):
                found += inlined(callee)
            return found

        return sorted(each for each in inlined("main") if each[0] not in ("constant", "reshape"))

    monkeypatch.setattr(Programs, "compile_all", lambda *arguments: None)
    engine = Engine(tiny, platform="neuron-sim", drafter=eagle, tree=TREE, platform_options=BUCKETS)
    programs = core_of(engine).runner.programs
    key = [key for key in programs.keys if key.kind == "round"][-1]
    dumped = (tmp_path / f"trn2-{programs.keys.name(key)}.mlir").read_text()
    assert work(programs.lowering.lower(key).program.as_text()) == work(dumped) != []


def install_compiler(folder, monkeypatch, code):
    (folder / "neuronx-cc").write_text(f"#!{sys.executable}\nimport sys\n{code}")
    (folder / "neuronx-cc").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


@pytest.mark.parametrize("cores", [1, 2])
def test_an_installed_compiler_gets_one_cores_program(tiny, tmp_path, monkeypatch, cores):
    code = "open(sys.argv[2]); open('program.neff', 'w').write(' '.join(sys.argv[1:]))"
    install_compiler(tmp_path, monkeypatch, code)
    monkeypatch.setenv("NEURON_CC_FLAGS", "--model-type transformer")
    options = {"drafter": None, "tensor_parallel": cores, "dump": tmp_path / "dump", **SMALL}
    assert specjax.compile(tiny, platform="neuron-inf2", **options).compiled
    stem = tmp_path / "dump/inf2-round-context41-batch2-nodes1"
    assert stem.with_suffix(".neff").read_text() == (
        "compile program.hlo --framework XLA --target inf2 --output program.neff "
        "--model-type transformer"
    )
    text = XlaComputation(stem.with_suffix(".hlo").read_bytes()).as_hlo_text()
    assert ("all-reduce" in text) == (cores > 1)
    assert "custom-call" not in text
    assert "sharding" not in text
    assert f"bf16[{-(-259 // cores)},72]" in text.splitlines()[0]  # its share of the embedding
    donated = stem.with_suffix(".mlir").read_text().count("tf.aliasing_output")
    assert text.splitlines()[0].count("-alias)") == donated > 2


def test_a_compilers_failure_is_passed_on(tiny, tmp_path, monkeypatch):
    install_compiler(tmp_path, monkeypatch, "sys.exit('[NCC_EVRF007] Too many \\x1b instructions')")
    with pytest.raises(SpecjaxError, match=r"(?s)status 1.*EVRF007\] Too many [^\x1b]+$"):
        specjax.compile(tiny, platform="neuron", drafter=None, **SMALL)
