"""`train`: the target answers prompts, and a drafter learns to predict its answers."""

import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import (
    FILE_OPTIONS,
    read_workload,
    refuse_images,
    take_file_options,
)
from specjax.drafters.common import assessment
from specjax.drafters.common.assessment import Assessment
from specjax.drafters.guard import taps_of
from specjax.drafters.lesson import Teacher
from specjax.drafters.registry import options_of
from specjax.engine.config import TARGET_OPTIONS, take_engine_options
from specjax.engine.inputs.options import PROMPT_OPTIONS, Options, check_options
from specjax.engine.runner.compile_cache import compile_cache
from specjax.models.loading.load import abstract_model, stored_tables
from specjax.ops.platforms.select import choose_platform
from specjax.training.assessing import assess, held_out_requests
from specjax.training.assignments import Assigner, Assignment, mix
from specjax.training.batches import Batches
from specjax.training.corpus import Corpus, corpus_date
from specjax.training.gathering import Gatherer
from specjax.training.loop import Budget, run_loop
from specjax.training.methods import read_method, read_method_options, save_drafter
from specjax.training.options import batch_shape, read_limits, read_optimizer
from specjax.training.presets import cpu_preset, with_preset
from specjax.training.record import RunRecord, kept_preset, locked
from specjax.training.steps import Steps
from specjax.utils.errors import OptionError, check_integer, check_names, check_number
from specjax.utils.files import local_folder, make_folder

_DATA_SHARE = 0.35  # the share of max_minutes that generating the data may take
_SAMPLING = (
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "generation_config",
)


@dataclass(frozen=True)
class Trained:
    folder: Path
    acceptance_by_depth: list[float]  # of a greedy chain, on held-out answers
    assessment: Assessment


@jax.enable_x64(False)
def train(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    method: Any = "eagle3",
    method_options: dict[str, Any] | None = None,
    modules: int | None = None,
    prompts: Any = None,
    own_prompts: float | None = None,
    data: str | os.PathLike[str] | None = None,
    data_tokens: int | None = None,
    max_minutes: float | None = None,
    epochs: float = 10,
    sequence_length: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    seed: int = 0,
    **options: Any,
) -> Trained:
    """Trains a drafter into the folder `out`, or resumes. docs/training.md has the arguments."""
    check_names(options, OPTIONS, "train")
    engine_options = take_engine_options(options, TARGET_OPTIONS)
    file_options = take_file_options(options)
    corpus_folder = local_folder("out", out) / "training" / "data"
    if data is not None:
        corpus_folder = local_folder("data", data)
    date = corpus_date(corpus_folder)
    options = {"chat": True, "template_date": date, **check_options(options, "train")}
    seed = check_integer("seed", seed, 0, 2**64 - 1)
    epochs = check_number("epochs", epochs, 1e-3, 1e6)
    limits = read_limits(prompts, own_prompts, data_tokens, max_minutes)

    target = Checkpoint.of_target(model, engine_options)
    target_model, _ = abstract_model(target.config)
    tasks = [] if prompts is None else read_workload(prompts, **file_options, own_sampling=True)
    if not target_model.vision or method != "mtp":
        refuse_images(tasks, target)
    elif limits.own_share or not all(task.images for task in tasks):
        raise OptionError(
            "This model reads pages, and cannot write its own. Give prompts whose rows each name "
            'one, as in {"images": "page1.png"}, and leave out own_prompts.'
        )
    platform = choose_platform(engine_options.get("platform", "auto"))
    if not platform.trains:
        raise OptionError(
            f"Training needs operations that {platform.description} lack. Use platform='cpu', "
            "or a GPU or TPU; the drafter then runs anywhere."
        )
    devices = jax.local_devices(backend=platform.device.platform)
    context_length = target.max_length or target_model.context_length
    batch_size, sequence_length = batch_shape(batch_size, sequence_length, context_length, devices)
    method_options = read_method_options(method_options, modules)
    preset = kept_preset(local_folder("out", out) / "training", method)
    if preset is None:
        preset = cpu_preset(method, target) if devices[0].platform == "cpu" else {}
    name, make_student = read_method(method, with_preset(method_options, preset), target)
    # The taps decide which hidden states the corpus needs, so a student is made before the corpus.
    untrained = make_student(np.zeros(target_model.vocab_size), seed)
    optimizer, schedule = read_optimizer(optimizer, learning_rate, untrained.learning_rate)
    taps = taps_of(
        untrained.assemble({**untrained.weights, **untrained.frozen}, np.float32),
        target_model.depth,
    )
    assigner = Assigner(target, Options(**options), sequence_length + 1)
    given = assigner.from_tasks(tasks, seed) if tasks else []
    own = assigner.to_write(seed) if limits.own_share else iter(())
    assignments = mix(iter(given), own, limits.own_share)

    folder, work = _claim_folder(out)
    with locked(work):
        make_folder("data", corpus_folder)
        with locked(corpus_folder):
            corpus = Corpus(corpus_folder, target, date)
            options |= corpus.keep_sampling(
                {name: options[name] for name in _SAMPLING if name in options}
            )
            fixed = {
                "model": corpus.fingerprint,
                "method": name,
                "seed": seed,
                "method_options": method_options,
                "sequence_length": sequence_length,
                "batch_size": batch_size,
            }
            record = RunRecord(work, fixed, preset, corpus.seconds)
            seats = engine_options.get("max_num_seqs")
            seats = check_integer("max_num_seqs", 64 if seats is None else seats, 1)
            image_rows = max((assignment.image_rows for assignment in given), default=0)
            max_model_len = min(image_rows + sequence_length + 1, context_length)
            engine_options |= {"max_num_seqs": seats, "max_model_len": max_model_len}
            changes = options.get("generation_config")
            gatherer = Gatherer(corpus, target, taps, engine_options, changes)
            start = record.start
            if start is None:
                longest = options.get("max_new_tokens", max(sequence_length // 4, 1))
                check_integer("max_new_tokens", longest, 1)
                sampling = options | {"max_new_tokens": longest}
                deadline = record.earlier_seconds + _DATA_SHARE * limits.seconds
                gatherer.add_texts(assignments, sampling, limits.tokens, deadline)
            elif start.shards > len(corpus.lengths):
                raise OptionError(
                    f"{corpus_folder} lacks answers that this run was trained on. Give the same "
                    "data folder as before, or choose another out."
                )
            _warn_of_unused(given, corpus, resumed=start is not None)
            shards = start.shards if start else len(corpus.lengths)
            batches = Batches(corpus, shards, taps, (batch_size, sequence_length), seed)
            gatherer.add_missing_states(shards)
            if start is None:
                start = record.begin_training(shards, corpus.seconds)
        target.models.clear()  # the states are on disk, so the target's memory can go

        with compile_cache():
            counts = corpus.token_counts(shards, target_model.vocab_size)
            student = make_student(counts, seed).calibrated(next(batches.training(0)))
            steps = Steps(student, _teacher(target, counts), optimizer, devices)
            budget = Budget(
                steps=math.ceil(epochs * batches.steps_per_epoch),
                seconds=max(limits.seconds - start.seconds, (1 - _DATA_SHARE) * limits.seconds),
            )
            learner, acceptance = run_loop(steps, batches, budget, schedule, work)
            (folder / assessment.FILE).unlink(missing_ok=True)  # it is of earlier weights
            save_drafter(folder, student, learner.weights)
        del steps, learner  # the target needs their memory
        requests = held_out_requests(batches.held_out_texts(), given, assigner, changes)
        found = assess(target, folder, requests, engine_options)
        found.save(folder)
    return Trained(folder, acceptance, found)


OPTIONS = (*options_of(train), *FILE_OPTIONS, *TARGET_OPTIONS, *_SAMPLING, *PROMPT_OPTIONS)


def _teacher(target: Checkpoint, token_counts: np.ndarray) -> Teacher:
    target_model, _ = abstract_model(target.config)
    embedding, head = stored_tables(target)
    on_host: dict[str, Any] = {
        "embedding": embedding.read(),
        "head": head.read(),
        "counts": token_counts,
    }
    return Teacher(**on_host, logit_cap=target_model.logit_cap)


def _warn_of_unused(given: list[Assignment], corpus: Corpus, resumed: bool) -> None:
    if unused := sum(assignment.key not in corpus.keys for assignment in given):
        cause = "max_minutes or data_tokens ended the answering"
        if resumed:
            cause = "this run's data was fixed when its training began. Another out can use them"
        warnings.warn(f"{unused} of {len(given)} prompts are not used: {cause}.", stacklevel=4)


def _claim_folder(out: str | os.PathLike[str]) -> tuple[Path, Path]:
    """Creates the drafter's folder and the run's. Refuses to overwrite weights from elsewhere."""
    folder = make_folder("out", out)
    taken = [name for name in ("config.json", "model.safetensors") if (folder / name).exists()]
    if taken and not (folder / "training" / "run.json").exists():
        raise OptionError(f"{folder} already holds {taken[0]}. Choose another folder, or empty it.")
    return folder, make_folder("out", folder / "training")
