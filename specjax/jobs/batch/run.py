"""Runs a batch job."""

import contextlib
import json
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import FLOAT_TYPES
from specjax.core.parallel.hosts import Hosts
from specjax.data.fields import FieldRules
from specjax.data.files import format_of
from specjax.drafters.registry import identify, options_of
from specjax.engine.config import ENGINE_OPTIONS, take_engine_options
from specjax.engine.engine import Engine
from specjax.engine.inputs.options import OPTION_NAMES, check_options
from specjax.jobs.batch.input_file import InputFile, InputShard, read_shard
from specjax.jobs.batch.lines import LineWriter
from specjax.jobs.batch.manifest import Manifest
from specjax.jobs.batch.migration import (
    inherited_source,
    migrate,
    version_1_changes,
    with_later_options,
)
from specjax.jobs.batch.openai_requests import default_temperature
from specjax.jobs.batch.pipeline import Pipeline
from specjax.jobs.batch.writer import OutputWriter
from specjax.models.loading.load import abstract_model, stored_tables
from specjax.models.loading.precision import Precision
from specjax.ops.api import Platform
from specjax.ops.platforms.select import platform_for
from specjax.utils.errors import NoRoomError, OptionError, check_names, show
from specjax.utils.progress import progress_bar

logger = logging.getLogger("specjax")

_SHARED_OPTIONS = tuple(name for name in OPTION_NAMES if name != "images")
_STEPS_PER_EXCHANGE = 16  # between hosts, since one waits for the round that is under way


@dataclass(frozen=True)
class Summary:
    rows: int  # in the output, an earlier run's included
    failed: int
    tokens: int = 0  # this and the rest are of this run
    seconds: float = 0.0
    tokens_per_round: float = 0.0


def batch(
    model: str | os.PathLike[str],
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    shard: str | tuple[int, int] | None = None,
    format: str | None = None,
    option_fields: Sequence[str] | None = None,
    data_fields: Sequence[str] | None = None,
    **options: Any,
) -> Summary:
    """Answers each row of `input` in `output`; the same call resumes. See docs/batch.md."""
    check_names(options, (*options_of(batch), *_SHARED_OPTIONS, *ENGINE_OPTIONS), "batch")
    engine_options = take_engine_options(options)
    options = {"chat": True, "seed": 0} | check_options(options, "batch")
    input, output, shard = _name("input", input), _name("output", output), read_shard(shard)
    if output.lower().endswith((".csv", ".tsv", ".gz", ".parquet", ".xlsx")):
        raise OptionError(f"The output is JSON Lines, but is named {show(output)}. Use .jsonl.")
    rules = FieldRules.of(option_fields, data_fields, raw=not options["chat"])
    platform = platform_for(engine_options)
    hosts = platform.devices.hosts
    options = dict(platform.request_defaults) | options

    with contextlib.closing(OutputWriter(output, hosts)) as ledger:
        found = ledger.claim()
        with hosts.all_or_none():
            found = migrate(found, input, format)
            source = _read_input(input, format, shard, rules, found)
            target = Checkpoint.of_target(model, engine_options)
            identity: dict[str, Any] = {"input": source.digest, "shard": shard}
            identity |= _model_identity(target, engine_options) | _bucket_identity(platform)
        identity |= _field_identity(rules)
        identity = json.loads(json.dumps(identity | {"n": 1} | options, default=repr))
        hosts.check_same(json.dumps(identity, sort_keys=True), "input, model or options")

        if found and found.inherited:
            found = with_later_options(found, identity)
        manifest = ledger.take_up(found, identity)
        if manifest.rows == source.rows and manifest.max_model_len:
            ledger.finish()
            return Summary(manifest.rows, manifest.failed)
        if manifest.max_model_len:
            logger.info("Resuming after %s of %s rows", f"{manifest.rows:,}", f"{source.rows:,}")
        options, openai_temperature = _job_defaults(manifest, options, target.generation_config)
        with _load(target, engine_options, manifest.max_model_len) as engine:
            # Options that would fail every row fail the job. The trial prompt has two tokens, since
            # forced_bos_token_id is refused only for a prompt of one.
            trial_prompt = [0] * min(2, engine.max_model_len - 1)
            engine.prepare(trial_prompt, options, "batch")
            manifest.max_model_len = engine.max_model_len
            ledger.begin()
            orders = source.requests(manifest.rows, openai_temperature)
            pipeline = Pipeline(engine, orders, options, manifest.begun)
            writer = LineWriter(target.name, source.for_openai)
            done = _run(pipeline, writer, ledger, source.rows, hosts)
        with hosts.all_or_none():
            source.check_unchanged()
        ledger.finish()
        return done


def _read_input(
    name: str, format: Any, shard: tuple[int, int], rules: FieldRules, found: Manifest | None
) -> InputShard:
    if found and found.inherited:
        return inherited_source(found, name, shard, rules)
    return InputShard(InputFile(name, format_of(name, format)), shard, rules)


def _field_identity(rules: FieldRules) -> dict[str, list[str]]:
    stated = {"option_fields": rules.option_fields, "data_fields": rules.data_fields}
    return {option: sorted(names) for option, names in stated.items() if names}


def _job_defaults(
    manifest: Manifest, options: dict[str, Any], config: HFConfig
) -> tuple[dict[str, Any], float]:
    """The options of every row, and the temperature of an OpenAI request that has none."""
    options = {"template_date": manifest.date} | options
    if manifest.inherited:
        options["generation_config"] = version_1_changes(config) | options.get(
            "generation_config", {}
        )
    config = config.with_values(**options.get("generation_config", {}))
    return options, options.get("temperature", default_temperature(config))


def _load(target: Checkpoint, options: dict[str, Any], settled_length: int | None) -> Engine:
    """A job keeps its first run's limit on a sequence, since answers may end there."""
    if settled_length is None:
        return Engine(target, **options)
    options = options | {"max_model_len": settled_length}
    try:
        return Engine(target, **options)
    except NoRoomError as error:
        raise NoRoomError(
            f"This job was begun with room for sequences of {settled_length:,} tokens, and needs "
            "as much to resume. Give it more memory, or begin another output."
        ) from error


def _name(option: str, path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise OptionError(f"{option} must be a file or a URL, but got {show(path)}.")
    return os.fspath(path)


def _model_identity(target: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
    precision, rule = Precision.from_options(options), options.get("acceptance", "match")
    outline, _ = abstract_model(target.config)  # refuses a bad config before the download
    dtype = precision.dtype or FLOAT_TYPES[stored_tables(target)[0].dtype]
    settled = Precision(dtype, precision.quantize, precision.kv_dtype or dtype).as_options()
    # Under the other rules, a sample depends on what was drafted.
    drafting = {name: options.get(name) for name in ("num_speculative_tokens", "tree")}
    if rule != "match":
        drafting["drafter"] = identify(options.get("drafter", "auto"), target)
    return {
        "model or lora": target.digest(),
        **settled,
        "max_model_len": target.max_length or outline.context_length,
        "acceptance": rule,
        **({} if rule == "match" else drafting),
    }


def _bucket_identity(platform: Platform) -> dict[str, int]:
    """The largest buckets decide which prompts are refused, and where answers end."""
    if platform.ahead_of_time is None:
        return {}
    buckets = {"prompt": platform.ahead_of_time.prompt_buckets, "token": platform.context_buckets}
    return {f"the largest {kind} bucket": max(sizes) for kind, sizes in buckets.items() if sizes}


def _run(
    pipeline: Pipeline, writer: LineWriter, ledger: OutputWriter, total: int, hosts: Hosts
) -> Summary:
    manifest, began = ledger.manifest, time.perf_counter()

    def so_far() -> Summary:
        seconds, per_round = time.perf_counter() - began, pipeline.tokens / max(pipeline.rounds, 1)
        return Summary(manifest.rows, manifest.failed, pipeline.tokens, seconds, per_round)

    shown = {"initial": manifest.rows, "disable": not hosts.leads}
    with (
        _signals_deferred() as received,
        progress_bar("Answering", total, unit=" rows", smoothing=0, **shown) as bar,
    ):
        while not pipeline.over:
            for _ in range(_STEPS_PER_EXCHANGE if hosts.several else 1):
                for order, answers in pipeline.step():
                    ledger.add(writer.line(order, answers), order.error)
            due, stops = zip(*hosts.gather([ledger.due, max(received, default=0)]), strict=True)
            if due[0] or any(stops) or pipeline.over:
                ledger.commit(pipeline.begun)
            if any(stops):
                received.append(max(stops))
                break
            bar.set_postfix_str(describe(so_far()), refresh=False)
            bar.update(manifest.rows - bar.n)
    return so_far()


def describe(done: Summary) -> str:
    rate = f"{done.tokens / max(done.seconds, 1e-9):,.1f} tokens/s"
    return f"{rate}, {done.tokens_per_round:.2f} tokens per round"


@contextlib.contextmanager
def _signals_deferred() -> Iterator[list[int]]:
    """A first request to stop is noted, and takes effect at the end. A second does not wait."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    stops = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    usual = {n: h for n in stops if (h := signal.getsignal(n)) not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()

    for number in usual:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # if the program's own handler has returned
