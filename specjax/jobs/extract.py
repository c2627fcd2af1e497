"""Writes hidden states in the layout of vLLM's `extract_hidden_states`, which speculators reads."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.eagle3_layout import default_taps
from specjax.checkpoints.tensors import FLOAT_TYPES, open_safetensors, write_safetensors
from specjax.core.errors import OptionError, check_flag, check_layers, check_names
from specjax.core.files import make_folder
from specjax.core.progress import progress_bar
from specjax.engine.engine import TARGET_OPTIONS, take_engine_options
from specjax.engine.options import OPTION_NAMES, check_options
from specjax.engine.prompt_files import encode_workload, read_workload
from specjax.engine.prompts import Request, derive_seed, is_finished
from specjax.engine.recording import Recording
from specjax.models.loading import fingerprint, outline_model, stored_tables
from specjax.models.precision import Precision

FORMAT_VERSION = 1
_OPTIONS = (
    *TARGET_OPTIONS,
    *(name for name in OPTION_NAMES if name not in ("n", "logprobs", "images")),
)
_ONLY_READ = {"max_new_tokens": 1, "min_new_tokens": 0}


def extract(
    model: str | os.PathLike[str],
    prompts: Any,
    output: str | os.PathLike[str],
    *,
    layers: Sequence[int] | None = None,
    include_output_tokens: bool = False,
    **options: Any,
) -> list[Path]:
    """Writes a file for each prompt, and returns their paths. docs/training.md has the layout."""
    check_names(options, ("layers", "include_output_tokens", *_OPTIONS), "extract")
    engine_options = take_engine_options(options, TARGET_OPTIONS)
    precision = Precision.from_options(engine_options)
    options = {"chat": True, "seed": 0, "max_new_tokens": 256} | check_options(options, "extract")
    if not check_flag("include_output_tokens", include_output_tokens):
        options |= _ONLY_READ
    if prompts is None:
        raise OptionError("extract needs prompts: a file or a list.")

    target = Checkpoint.of_target(model, engine_options)
    depth = outline_model(target.config)[0].depth
    taps = (
        (*default_taps(depth), depth) if layers is None else check_layers("layers", layers, depth)
    )
    tasks = read_workload(prompts)
    encoded, engine_options["max_model_len"] = encode_workload(
        tasks, target, options, close_finished=True
    )
    folder = make_folder("output", output)
    paths = [folder / f"hs_{index}.safetensors" for index in range(len(encoded))]

    job = repr((fingerprint(target), precision, taps, sorted(options.items())))
    marks = [hashlib.sha256(f"{job}{tokens}".encode()).hexdigest()[:32] for tokens in encoded]
    left = [index for index, path in enumerate(paths) if not _is_done(path, marks[index])]
    if not left:
        return paths

    dtype = precision.dtype or FLOAT_TYPES[stored_tables(target)[0].dtype]

    def request(index: int) -> Request:
        own = _ONLY_READ if is_finished(tasks[index].prompt) else {}
        return Request(
            encoded[index], **options | own | {"seed": derive_seed(options["seed"], index)}
        )

    recording = Recording(target, taps, **engine_options)
    with progress_bar(
        "Extracting", len(paths), initial=len(paths) - len(left), unit=" prompts"
    ) as bar:
        for index, result, _, states in recording.run((index, request(index)) for index in left):
            tokens = np.array([*result.prompt_token_ids, *result.token_ids[:-1]], np.int64)
            tensors = {"hidden_states": states.astype(dtype), "token_ids": tokens}
            notes = {"format_version": str(FORMAT_VERSION), "layers": json.dumps(taps)}
            write_safetensors(paths[index], tensors, request=marks[index], **notes)
            bar.update()
    return paths


def _is_done(path: Path, mark: str) -> bool:
    if not path.exists():
        return False
    with open_safetensors(path) as file:
        if (file.metadata() or {}).get("request") != mark:
            raise OptionError(
                f"{path} is from another prompt, model or options. Choose another output folder."
            )
    return True
