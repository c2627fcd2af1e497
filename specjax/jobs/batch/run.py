"""Runs a batch job: answers a file of prompts, and resumes where an earlier run stopped."""

import contextlib
import json
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import FLOAT_TYPES
from specjax.core.parallel.hosts import Hosts
from specjax.data.fields import FieldRules
from specjax.data.files import format_of
from specjax.drafters.choice import identify
from specjax.drafters.registry import options_of
from specjax.engine.config import ENGINE_OPTIONS, take_engine_options
from specjax.engine.engine import Engine
from specjax.engine.inputs.chat.template import check_template_syntax
from specjax.engine.inputs.options import JOB_OPTIONS, check_options
from specjax.jobs.batch.input_file import InputFile, InputShard, read_shard
from specjax.jobs.batch.lines import LineWriter
from specjax.jobs.batch.manifest import Manifest
from specjax.jobs.batch.migration import (
    inherited_source,
    migrate,
    version_1_changes,
    with_later_options,
)
from specjax.jobs.batch.pipeline import Pipeline
from specjax.jobs.batch.table_output import TableOutput
from specjax.jobs.batch.writer import OutputWriter
from specjax.models.loading.load import abstract_model, stored_tables
from specjax.models.loading.precision import Precision
from specjax.openai_format.requests import default_temperature
from specjax.ops.api import Platform
from specjax.ops.platforms.select import platform_for
from specjax.rules.registry import identify_rule, make_rule
from specjax.utils.errors import NoRoomError, OptionError, check_names, show
from specjax.utils.files import as_stored
from specjax.utils.progress import progress_bar

logger = logging.getLogger("specjax")

_SHARED_OPTIONS = tuple(name for name in JOB_OPTIONS if name != "images")
# Hosts agree on whether to commit or stop only once in this many steps, since each exchange has to
# wait for the step that is running on the devices.
_STEPS_PER_EXCHANGE = 16


@dataclass(frozen=True)
class Summary:
    """`rows` and `failed` count the whole output. The other figures are for this run alone."""

    rows: int
    failed: int
    tokens: int = 0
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
    template: str | None = None,
    system: str | None = None,
    **options: Any,
) -> Summary:
    """Answers each row of `input` in `output`; the same call resumes. See docs/batch.md."""
    check_names(options, (*options_of(batch), *_SHARED_OPTIONS, *ENGINE_OPTIONS), "batch")
    engine_options = take_engine_options(options)
    options = {"chat": True, "seed": 0} | check_options(options, "batch")
    check_template_syntax(options.get("chat_template"))
    input = _check_path("input", input)
    output = _check_path("output", output)
    shard = read_shard(shard)
    table = TableOutput.named(output)
    rules = FieldRules.of(option_fields, data_fields, not options["chat"], template, system)
    platform = platform_for(engine_options)
    hosts = platform.devices.hosts
    options = dict(platform.request_defaults) | options

    with contextlib.closing(OutputWriter(output, table, hosts)) as writer:
        stored = writer.claim()
        with hosts.all_or_none():
            stored = migrate(stored, input, format)
            input_shard = _read_input(input, format, shard, rules, stored)
            target = Checkpoint.of_target(model, engine_options)
            # The identity is all that the answers depend on. A job resumes only if it is unchanged.
            identity: dict[str, Any] = {"input": input_shard.digest, "shard": shard}
            identity |= _model_identity(target, engine_options)
            identity |= _bucket_identity(platform)
        identity |= _field_identity(rules, template)
        identity = as_stored(identity | {"n": 1} | options)
        identity.pop("cache_salt", None)  # it changes no answer, and may be a secret
        hosts.check_same(json.dumps(identity, sort_keys=True), "input, model or options")

        if stored and stored.inherited:
            stored = with_later_options(stored, identity)
        manifest = writer.take_up(stored, identity)
        if manifest.max_model_len:  # it is set once a run has begun
            if manifest.rows == input_shard.rows:
                writer.finish()
                return Summary(manifest.rows, manifest.failed)
            logger.info(
                "Resuming after %s of %s rows", f"{manifest.rows:,}", f"{input_shard.rows:,}"
            )
        writer.check_table_is_free()
        options, openai_temperature = _job_defaults(manifest, options, target.generation_config)
        with _load_engine(target, engine_options, manifest.max_model_len) as engine:
            _check_shared_options(engine, options)
            manifest.max_model_len = engine.max_model_len
            writer.begin()
            batch_requests = input_shard.requests(manifest.rows, openai_temperature)
            pipeline = Pipeline(engine, batch_requests, options, manifest.begun)
            line_writer = LineWriter(target.name, input_shard.for_openai)
            summary = _answer_rows(pipeline, line_writer, writer, input_shard.rows, hosts)
        with hosts.all_or_none():
            input_shard.check_unchanged()
        writer.finish()
        return summary


def _check_path(option: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise OptionError(f"{option} must be a file or a URL, but got {show(path)}.")
    return os.fspath(path)


def _read_input(
    name: str,
    format: str | None,
    shard: tuple[int, int],
    rules: FieldRules,
    stored: Manifest | None,
) -> InputShard:
    if stored and stored.inherited:
        return inherited_source(stored, name, shard, rules)
    file = InputFile(name, format_of(name, format), prompt_columns=rules.prompt_columns)
    return InputShard(file, shard, rules)


def _model_identity(target: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
    """The model, and those of the engine's options that can change an answer."""
    precision = Precision.from_options(options)
    rule = make_rule("acceptance", options.get("acceptance", "match"))
    model, _ = abstract_model(target.config)  # refuses a bad config before weights are downloaded
    dtype = precision.dtype or FLOAT_TYPES[stored_tables(target)[0].dtype]
    resolved_precision = Precision(dtype, precision.quantize, precision.kv_dtype or dtype)
    drafting = {}
    if not rule.reproduces_plain:  # a sample then depends on what was drafted
        drafting = {
            "num_speculative_tokens": options.get("num_speculative_tokens"),
            "tree": options.get("tree"),
            "drafter": identify(options.get("drafter", "auto"), target),
        }
    return {
        "model or lora": target.digest(),
        **resolved_precision.as_options(),
        "max_model_len": target.max_length or model.context_length,
        "acceptance": identify_rule(rule),
        **drafting,
    }


def _bucket_identity(platform: Platform) -> dict[str, int]:
    """The largest compiled sizes, which decide which prompts are refused and where answers end."""
    if platform.ahead_of_time is None:
        return {}
    buckets = {"prompt": platform.ahead_of_time.prompt_buckets, "token": platform.context_buckets}
    return {f"the largest {kind} bucket": max(sizes) for kind, sizes in buckets.items() if sizes}


def _field_identity(rules: FieldRules, template: str | None) -> dict[str, Any]:
    options = {
        "option_fields": sorted(rules.option_fields),
        "data_fields": sorted(rules.data_fields),
        "template": template,
        "system": rules.system,
    }
    return {option: value for option, value in options.items() if value}


def _job_defaults(
    manifest: Manifest, options: dict[str, Any], config: HFConfig
) -> tuple[dict[str, Any], float]:
    """The options that all rows share, and the temperature of an OpenAI request that has none."""
    options = {"template_date": manifest.date} | options
    overrides = options.get("generation_config", {})
    if manifest.inherited:
        overrides = version_1_changes(config) | overrides
        options["generation_config"] = overrides
    config = config.with_values(**overrides)
    return options, options.get("temperature", default_temperature(config))


def _load_engine(target: Checkpoint, options: dict[str, Any], stored_length: int | None) -> Engine:
    """A resumed job keeps the `max_model_len` of its first run, since answers may end there."""
    if stored_length is None:
        return Engine(target, **options)
    options = options | {"max_model_len": stored_length}
    try:
        return Engine(target, **options)
    except NoRoomError as error:
        raise NoRoomError(
            f"This job was begun with room for sequences of {stored_length:,} tokens, and needs "
            "as much to resume. Give it more memory, or begin another output."
        ) from error


def _check_shared_options(engine: Engine, options: dict[str, Any]) -> None:
    """Raises for options that would fail every row, by preparing a trial prompt with them."""
    # The prompt has two tokens, since forced_bos_token_id is refused only for a prompt of one.
    trial_prompt = [0] * min(2, engine.max_model_len - 1)
    if "tools" not in options:  # each row may have its own
        options = options | {"tool_choice": None}
    engine.prepare(trial_prompt, options, "batch")


def _answer_rows(
    pipeline: Pipeline, line_writer: LineWriter, writer: OutputWriter, num_rows: int, hosts: Hosts
) -> Summary:
    """Steps the pipeline and commits its rows, until it finishes or any host gets a signal."""
    manifest = writer.manifest
    began = time.perf_counter()
    steps_per_exchange = _STEPS_PER_EXCHANGE if hosts.several else 1

    def summary_so_far() -> Summary:
        return Summary(
            rows=manifest.rows,
            failed=manifest.failed,
            tokens=pipeline.tokens,
            seconds=time.perf_counter() - began,
            tokens_per_round=pipeline.tokens / max(pipeline.rounds, 1),
        )

    with (
        _signals_deferred() as signals,
        progress_bar(
            "Answering",
            num_rows,
            unit=" rows",
            smoothing=0,
            initial=manifest.rows,
            disable=not hosts.leads,
        ) as bar,
    ):
        while not pipeline.is_finished:
            for _ in range(steps_per_exchange):
                for batch_request, answers in pipeline.step():
                    writer.add(line_writer.line(batch_request, answers), batch_request.error)
            commit_is_due, stop_signal = _agree_with_hosts(hosts, writer.due, signals)
            if commit_is_due or stop_signal or pipeline.is_finished:
                writer.commit(pipeline.begun)
            if stop_signal:
                signals.append(stop_signal)  # another host may have been the one to receive it
                break
            bar.set_postfix_str(describe_speed(summary_so_far()), refresh=False)
            bar.update(manifest.rows - bar.n)
    return summary_so_far()


def _agree_with_hosts(hosts: Hosts, commit_is_due: bool, signals: list[int]) -> tuple[bool, int]:
    """Returns whether process 0 wants to commit, and a signal that any host has received, or 0."""
    own_signal = max(signals, default=0)
    due_by_host, signal_by_host = zip(*hosts.gather([commit_is_due, own_signal]), strict=True)
    return due_by_host[0], max(signal_by_host)


def describe_speed(summary: Summary) -> str:
    tokens_per_second = summary.tokens / max(summary.seconds, 1e-9)
    return f"{tokens_per_second:,.1f} tokens/s, {summary.tokens_per_round:.2f} tokens per round"


@contextlib.contextmanager
def _signals_deferred() -> Iterator[list[int]]:
    """Adds the first SIGINT or SIGTERM to the yielded list, and raises it when the block ends.

    A second signal takes effect at once.
    """
    received: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number)
            if handler not in (None, signal.SIG_IGN):
                previous_handlers[number] = handler

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def record_signal(number: int, frame: FrameType | None) -> None:
        received.append(number)
        restore_handlers()

    for number in previous_handlers:
        signal.signal(number, record_signal)
    try:
        yield received
    finally:
        restore_handlers()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # reached if the program has a handler of its own, which returned
