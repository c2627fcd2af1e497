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
from specjax.utils.text import escape_controls

_SHARD_MAP = "sdy.manual_computation"
_ALIAS = "tf.aliasing_output"  # on a donated argument: the index of the result that reuses it
_LAST_LINES = 12  # of the compiler's output, shown when it fails


def one_cores_hlo(lowered: jax.stages.Lowered) -> bytes:
    """The serialised HLO of the program that one core runs.

    On an instance, AWS's plugin partitions a program among the cores. specjax's programs are
    written for one core already, so this is the body of their `shard_map`, without the sharding
    annotations.
    """
    whole: Any = lowered.compiler_ir("stablehlo")
    with whole.context, ir.Location.unknown():
        module = whole.operation.clone()
        members = list(module.regions[0].blocks[0])
        main = next(op for op in members if op.operation.name == "func.func")
        body = main.regions[0].blocks[0]
        pairs = _aliases(main)
        arguments = list(body.arguments)
        results = list(list(body)[-1].operands)
        if mapped := next((op for op in body if op.operation.name == _SHARD_MAP), None):
            body = mapped.regions[0].blocks[0]
            arguments = list(mapped.operands)
            results = list(mapped.results)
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
    return [
        (argument, results[attributes[_ALIAS].value])
        for argument, attributes in pairs
        if _ALIAS in attributes
    ]


def _make_main(body: Any, aliases: dict[int, int], before: Any) -> None:
    """Makes the block `body` a new function `main`. `aliases` maps its arguments to its results."""
    end = list(body)[-1]
    integer = ir.IntegerType.get_signless(32)
    argument_types = [value.type for value in body.arguments]
    result_types = [value.type for value in end.operands]
    argument_attributes: list[Any] = [
        {_ALIAS: ir.IntegerAttr.get(integer, aliases[number])} if number in aliases else {}
        for number in range(len(body.arguments))
    ]
    attributes = {
        "sym_name": ir.StringAttr.get("main"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(argument_types, result_types)),
        "arg_attrs": ir.ArrayAttr.get([ir.DictAttr.get(each) for each in argument_attributes]),
    }
    ir.Operation.create("func.return", operands=list(end.operands), ip=ir.InsertionPoint(end))
    end.operation.erase()
    place = ir.InsertionPoint(before)
    main = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=place)
    body.append_to(main.regions[0])


def compile_offline(lowered: jax.stages.Lowered, chip: str, stem: Path | None) -> bool:
    """Compiles a program if `neuronx-cc` is installed, and returns whether it was.

    With a `stem`, the HLO and any compiled NEFF file are saved under that name.
    """
    compiler = shutil.which("neuronx-cc")
    if not compiler and not stem:
        return False
    hlo = one_cores_hlo(lowered)
    if stem:
        with replacing(Path(f"{stem}.hlo")) as temporary:
            temporary.write_bytes(hlo)
    if not compiler:
        return False
    with tempfile.TemporaryDirectory() as folder:  # the compiler leaves logs in its working folder
        Path(folder, "program.hlo").write_bytes(hlo)
        command = [os.path.abspath(compiler), "compile", "program.hlo", "--framework", "XLA"]
        command += ["--target", chip, "--output", "program.neff", *_users_flags()]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode or not Path(folder, "program.neff").exists():
            output = done.stdout.decode(errors="replace").splitlines()[-_LAST_LINES:]
            raise SpecjaxError(
                f"neuronx-cc made no program{f' of {stem.name}' if stem else ''} (status "
                f"{done.returncode}). It ended with:\n" + "\n".join(map(escape_controls, output))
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
