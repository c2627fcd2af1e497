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
from jaxlib import _jax

from specjax.core.errors import SpecjaxError
from specjax.core.files import replacing
from specjax.core.text import defuse

_LAST_LINES = 12


def one_cores_hlo(lowered: jax.stages.Lowered) -> bytes:
    """On an instance the plugin partitions a program. Ours are written for one core already, so
    that is the body of their `shard_map`.
    """
    whole: Any = lowered.compiler_ir("stablehlo")
    with whole.context, ir.Location.unknown():
        module = whole.operation.clone()
        by_name = {op.operation.name: op for op in reversed(list(module.regions[0].blocks[0]))}
        main = by_name["func.func"]
        for mapped in main.regions[0].blocks[0]:
            if mapped.operation.name == "sdy.manual_computation":
                _make_main(mapped.regions[0].blocks[0], before=main)
                main.operation.erase()
                by_name["sdy.mesh"].operation.erase()
                break
        convert: Any = _jax.mlir.mlir_module_to_xla_computation
        return convert(module.get_asm(), use_tuple_args=False).as_serialized_hlo_module_proto()


def _make_main(body: Any, before: Any) -> None:
    end = list(body)[-1]
    types = [[value.type for value in values] for values in (body.arguments, end.operands)]
    attributes = {
        "sym_name": ir.StringAttr.get("main"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(*types)),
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
