"""Writes hidden states in the layout of vLLM's `extract_hidden_states`, which speculators reads."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import FLOAT_TYPES, open_safetensors, write_safetensors
from specjax.data.hidden_states import Recording
from specjax.data.workloads import (
    FILE_OPTIONS,
    Task,
    encode_workload,
    read_workload,
    take_file_options,
)
from specjax.drafters.eagle.layout import default_taps
from specjax.engine.config import TARGET_OPTIONS, take_engine_options
from specjax.engine.inputs.chat import dates
from specjax.engine.inputs.chat.messages import is_finished
from specjax.engine.inputs.options import LOGPROB_OPTIONS, OPTION_NAMES, check_options
from specjax.engine.inputs.prompts import Request, derive_seed
from specjax.models.loading.load import abstract_model, fingerprint, stored_tables
from specjax.models.loading.precision import Precision
from specjax.utils.errors import OptionError, check_flag, check_layers, check_names
from specjax.utils.files import local_folder, make_folder
from specjax.utils.progress import progress_bar

FORMAT_VERSION = 2
_OPTIONS = (
    *FILE_OPTIONS,
    *TARGET_OPTIONS,
    *(name for name in OPTION_NAMES if name not in ("n", "images", *LOGPROB_OPTIONS)),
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
    file_options = take_file_options(options)
    precision = Precision.from_options(engine_options)
    options = {"chat": True, "seed": 0, "max_new_tokens": 256} | check_options(options, "extract")
    if not check_flag("include_output_tokens", include_output_tokens):
        options |= _ONLY_READ
    if prompts is None:
        raise OptionError("extract needs prompts: a file or a list.")

    target = Checkpoint.of_target(model, engine_options)
    depth = abstract_model(target.config)[0].depth
    taps = (
        (*default_taps(depth), depth) if layers is None else check_layers("layers", layers, depth)
    )
    tasks = read_workload(prompts, **file_options, own_sampling=include_output_tokens)
    date = _date_of_job(local_folder("output", output))
    encoded, engine_options["max_model_len"] = encode_workload(
        tasks, target, {"template_date": date} | options, close_finished=True
    )
    folder = make_folder("output", output)
    paths = [folder / f"hs_{index}.safetensors" for index in range(len(encoded))]

    job = repr((fingerprint(target), precision, taps, sorted(options.items())))
    marks = [_mark(job, tokens, task) for tokens, task in zip(encoded, tasks, strict=True)]
    left = [index for index, path in enumerate(paths) if not _is_done(path, marks[index])]
    if not left:
        return paths

    dtype = precision.dtype or FLOAT_TYPES[stored_tables(target)[0].dtype]

    def request(index: int) -> Request:
        own = options | {"seed": derive_seed(options["seed"], index)} | dict(tasks[index].options)
        if is_finished(tasks[index].prompt) or not include_output_tokens:
            # Nothing that is drawn is kept, so no setting of the checkpoint's matters.
            own |= _ONLY_READ | {
                "generation_config": dict.fromkeys(target.generation_config.values)
            }
        return Request(encoded[index], **own)

    recording = Recording(target, taps, **engine_options)
    with progress_bar(
        "Extracting", len(paths), initial=len(paths) - len(left), unit=" prompts"
    ) as bar:
        for index, result, _, states in recording.run((index, request(index)) for index in left):
            tokens = np.array([*result.prompt_token_ids, *result.token_ids[:-1]], np.int64)
            tensors = {"hidden_states": states.astype(dtype), "token_ids": tokens}
            notes = {
                "format_version": str(FORMAT_VERSION),
                "layers": json.dumps(taps),
                "date": date,
            }
            write_safetensors(paths[index], tensors, request=marks[index], **notes)
            bar.update()
    return paths


def _date_of_job(folder: Path) -> str:
    """A job that has begun keeps its date, which a chat template may print into every prompt."""
    path = next(folder.glob("hs_*.safetensors"), None)
    if path is None:
        return dates.now()
    with open_safetensors(path) as file:
        stated = (file.metadata() or {}).get("date")
    return stated or dates.written_at(path)


def _mark(job: str, tokens: list[int], task: Task) -> str:
    """Identifies all that a file's states depend on."""
    sampling = sorted(task.sampling.items())
    return hashlib.sha256(f"{job}{tokens}{sampling or ''}".encode()).hexdigest()[:32]


def _is_done(path: Path, mark: str) -> bool:
    if not path.exists():
        return False
    with open_safetensors(path) as file:
        if (file.metadata() or {}).get("request") != mark:
            raise OptionError(
                f"{path} is from another prompt, model or options. Choose another output folder."
            )
    return True
