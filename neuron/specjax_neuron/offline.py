"""Runs `neuronx-cc`, which needs no accelerator."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax.extend.mlir import ir
from jaxlib import _jax  # JAX's public API converts only an unedited `Lowered` to HLO

from specjax.utils.errors import SpecjaxError
from specjax.utils.files import replacing
from specjax.utils.text import defuse

_SHARD_MAP, _ALIAS = "sdy.manual_computation", "tf.aliasing_output"
_LAST_LINES = 12


def one_cores_hlo(lowered: jax.stages.Lowered) -> bytes:
    """On an instance the plugin partitions a program. Ours are written for one core already, so
    that is the body of their `shard_map`, with nothing said of sharding.
    """
    whole: Any = lowered.compiler_ir("stablehlo")
    with whole.context, ir.Location.unknown():
        module = whole.operation.clone()
        members = list(module.regions[0].blocks[0])
        main = next(op for op in members if op.operation.name == "func.func")
        body, pairs = main.regions[0].blocks[0], _aliases(main)
        arguments, results = list(body.arguments), list(list(body)[-1].operands)
        if mapped := next((op for op in body if op.operation.name == _SHARD_MAP), None):
            body = mapped.regions[0].blocks[0]
            arguments, results = list(mapped.operands), list(mapped.results)
        aliases = {
            arguments.index(given): results.index(result)
            for given, result in pairs
            if given in arguments and result in results
        }
        _make_main(body, aliases, before=main)
        for op in (main, *(op for op in members if op.operation.name == "sdy.mesh")):
            op.operation.erase()
        convert: Any = _jax.mlir.mlir_module_to_xla_computation
        return convert(module.get_asm(), use_tuple_args=False).as_serialized_hlo_module_proto()


def _aliases(main: Any) -> list[tuple[Any, Any]]:
    """Each donated argument, with the result that takes its place."""
    body = main.regions[0].blocks[0]
    results = list(body)[-1].operands
    pairs = zip(body.arguments, main.arg_attrs or (), strict=False)
    return [(given, results[note[_ALIAS].value]) for given, note in pairs if _ALIAS in note]


def _make_main(body: Any, aliases: dict[int, int], before: Any) -> None:
    end, integer = list(body)[-1], ir.IntegerType.get_signless(32)
    types = [[value.type for value in values] for values in (body.arguments, end.operands)]
    notes: list[Any] = [
        {_ALIAS: ir.IntegerAttr.get(integer, aliases[number])} if number in aliases else {}
        for number in range(len(body.arguments))
    ]
    attributes = {
        "sym_name": ir.StringAttr.get("main"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(*types)),
        "arg_attrs": ir.ArrayAttr.get([ir.DictAttr.get(note) for note in notes]),
    }
    ir.Operation.create("func.return", operands=list(end.operands), ip=ir.InsertionPoint(end))
    end.operation.erase()
    place = ir.InsertionPoint(before)
    main = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=place)
    body.append_to(main.regions[0])


def compile_offline(lowered: jax.stages.Lowered, chip: str, stem: Path | None) -> bool:
    compiler = shutil.which("neuronx-cc")
    if not compiler and not stem:
        return False
    hlo = one_cores_hlo(lowered)
    if stem:
        with replacing(Path(f"{stem}.hlo")) as temporary:
            temporary.write_bytes(hlo)
    if not compiler:
        return False
    with tempfile.TemporaryDirectory() as folder:  # it leaves logs where it runs
        Path(folder, "program.hlo").write_bytes(hlo)
        command = [os.path.abspath(compiler), "compile", "program.hlo", "--framework", "XLA"]
        command += ["--target", chip, "--output", "program.neff", *_users_flags()]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode or not Path(folder, "program.neff").exists():
            said = done.stdout.decode(errors="replace").splitlines()[-_LAST_LINES:]
            raise SpecjaxError(
                f"neuronx-cc made no program{f' of {stem.name}' if stem else ''} (status "
                f"{done.returncode}). It ended with:\n" + "\n".join(map(defuse, said))
            )
        if stem:
            with replacing(Path(f"{stem}.neff")) as temporary:
                shutil.copyfile(Path(folder, "program.neff"), temporary)
    return True


def _users_flags() -> list[str]:
    try:
        return shlex.split(os.environ.get("NEURON_CC_FLAGS", ""))
    except ValueError as error:
        raise SpecjaxError(f"NEURON_CC_FLAGS cannot be split into flags ({error}).") from error
