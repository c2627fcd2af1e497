"""Times a new process to its first token, with the weights on disk and the caches empty or full."""

import os
import subprocess
import sys
import time
from pathlib import Path

import jax

from accelerator import peer
from accelerator.bench import OURS, PEER, TARGET, XLA, Bench
from accelerator.models import write_checkpoint

_COLD = "First token from a cold cache, s"
_WARM = "First token from a warm cache, s"
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "JAX_COMPILATION_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)


def start(bench: Bench) -> None:
    jax.config.update("jax_platforms", "cpu")  # this process must leave the device to the others
    bench.record(_COLD, TARGET, 60)
    bench.record(_WARM, TARGET, 15)
    model = write_checkpoint(bench, bench.size.llama)
    prompt = " ".join(f"w{token}" for token in range(bench.size.prompt))

    commands = {}
    for contender in (OURS, XLA):
        options = bench.engine_options(contender) | {"max_new_tokens": 16, "temperature": 0}
        if bench.is_rehearsal:
            options |= {"drafter": "none", "max_model_len": 64, "max_new_tokens": 2}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        commands[contender] = [
            "-m",
            "specjax",
            "generate",
            prompt,
            "--raw",
            f"--model={model}",
            *flags,
        ]
    if reason := peer.objection(bench.machine["back end"]):
        bench.record(_COLD, PEER, reason)
    else:
        device = "cpu" if bench.is_rehearsal else "cuda"
        # Without -P, the module `kernels` beside the script would hide the package of that name.
        commands[PEER] = ["-P", peer.__file__, str(model), device, prompt]

    for contender, command in commands.items():
        caches = bench.new_folder()
        texts = []
        for what in (_COLD, _WARM):
            with bench.attempt(what, contender):
                seconds, text = _time_first_output([sys.executable, *command], caches)
                bench.record(what, contender, seconds)
                texts.append(text)
        # Without equal bits, the policy's choice of drafts may change the answer.
        bench.record(
            "The two starts give one answer", contender, len(texts) == 2 and texts[0] == texts[1]
        )


def _time_first_output(command: list[str], caches: Path) -> tuple[float, bytes]:
    environment = os.environ | {name: str(caches / name) for name in _CACHE_VARIABLES}
    began = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout
        text = process.stdout.read(1)
        seconds = time.perf_counter() - began
        text += process.stdout.read()
    if process.returncode:
        raise RuntimeError(f"it ended with status {process.returncode}; its error is above")
    return seconds, text
