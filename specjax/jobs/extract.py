"""Writes the target's hidden states to files, for training a drafter elsewhere.

The files have the layout of vLLM's `extract_hidden_states`, which the speculators library reads.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tensors import FLOAT_TYPES, open_safetensors, write_safetensors
from specjax.data.hidden_states import Recorded, Recording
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
from specjax.engine.inputs.options import JOB_OPTIONS, LOGPROB_OPTIONS, check_options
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
    *(name for name in JOB_OPTIONS if name not in ("n", "images", *LOGPROB_OPTIONS)),
)
# The one token that these options generate is not stored, so a file covers only the prompt.
_PROMPT_ONLY = {"max_new_tokens": 1, "min_new_tokens": 0}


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
        options |= _PROMPT_ONLY
    if prompts is None:
        raise OptionError("extract needs prompts: a file or a list.")

    target = Checkpoint.of_target(model, engine_options)
    taps = _resolve_layers(layers, target)
    tasks = read_workload(prompts, **file_options, own_sampling=include_output_tokens)
    date = _date_of_job(local_folder("output", output))
    encoded, max_model_len = encode_workload(
        tasks, target, {"template_date": date} | options, close_finished=True
    )
    engine_options["max_model_len"] = max_model_len
    folder = make_folder("output", output)
    paths = [folder / f"hs_{index}.safetensors" for index in range(len(encoded))]

    # This text is hashed into stored files. If its form changes, their jobs cannot resume.
    job = repr((fingerprint(target), precision, taps, sorted(options.items())))
    digests = [
        _request_digest(job, tokens, task) for tokens, task in zip(encoded, tasks, strict=True)
    ]
    remaining = [index for index, path in enumerate(paths) if not _is_done(path, digests[index])]
    if not remaining:
        return paths

    def request_for(index: int) -> Request:
        task = tasks[index]
        own_options = {**options, "seed": derive_seed(options["seed"], index), **task.options}
        if is_finished(task.prompt) or not include_output_tokens:
            own_options |= _PROMPT_ONLY
            # No sampled token is stored, so the checkpoint's generation settings are all unset.
            own_options["generation_config"] = dict.fromkeys(target.generation_config.values)
        return Request(encoded[index], **own_options)

    dtype = precision.dtype or FLOAT_TYPES[stored_tables(target)[0].dtype]
    metadata = {"format_version": str(FORMAT_VERSION), "layers": json.dumps(taps), "date": date}
    recording = Recording(target, taps, **engine_options)
    num_done = len(paths) - len(remaining)
    with progress_bar("Extracting", len(paths), initial=num_done, unit=" prompts") as bar:
        for recorded in recording.run((index, request_for(index)) for index in remaining):
            index = recorded.label
            tensors = _tensors(recorded, dtype)
            write_safetensors(paths[index], tensors, request=digests[index], **metadata)
            bar.update()
    return paths


def _resolve_layers(layers: Sequence[int] | None, target: Checkpoint) -> tuple[int, ...]:
    """By default, the layers that EAGLE-3 reads, and the last."""
    model, _ = abstract_model(target.config)
    if layers is None:
        return (*default_taps(model.depth), model.depth)
    return check_layers("layers", layers, model.depth)


def _tensors(recorded: Recorded, dtype: Any) -> dict[str, np.ndarray]:
    result = recorded.result
    # The answer's last token never went through the model, so it has no hidden states.
    token_ids = np.array([*result.prompt_token_ids, *result.token_ids[:-1]], np.int64)
    return {"hidden_states": recorded.taps.astype(dtype), "token_ids": token_ids}


def _date_of_job(folder: Path) -> str:
    """A resumed job keeps its first run's date, since a chat template may put it in each prompt."""
    path = next(folder.glob("hs_*.safetensors"), None)
    if path is None:
        return dates.now()
    return _read_metadata(path).get("date") or dates.written_at(path)


def _request_digest(job: str, tokens: list[int], task: Task) -> str:
    """A hash of all that one file's hidden states depend on. The file stores it as "request"."""
    sampling = str(sorted(task.sampling.items())) if task.sampling else ""
    return hashlib.sha256(f"{job}{tokens}{sampling}".encode()).hexdigest()[:32]


def _is_done(path: Path, digest: str) -> bool:
    """Whether an earlier run wrote `path`. Raises if the file is from another request."""
    if not path.exists():
        return False
    if _read_metadata(path).get("request") != digest:
        raise OptionError(
            f"{path} is from another prompt, model or options. Choose another output folder."
        )
    return True


def _read_metadata(path: Path) -> dict[str, str]:
    with open_safetensors(path) as file:
        return file.metadata() or {}
