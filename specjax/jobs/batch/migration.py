"""Upgrades a version 1 manifest to version 2, so that its job resumes with its finished rows.

A version 1 job guessed its input's format from the content, read fewer fields as options, and
applied fewer of the checkpoint's generation settings. It goes on doing all three, by means of the
manifest's `inherited`.
"""

import contextlib
import itertools
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specjax.checkpoints.hf_config import HFConfig
from specjax.data.fields import FieldRules
from specjax.data.rows import PROMPT_KEYS
from specjax.engine.inputs.generation_config import OPTION_SETTINGS
from specjax.jobs.batch.input_file import InputFile, InputShard, digest_rows
from specjax.jobs.batch.manifest import FORMAT_VERSION, Manifest
from specjax.utils.errors import OptionError, PromptError

logger = logging.getLogger("specjax")

# The formats, generation settings and row options that version 1 knew.
_FORMATS = "jsonl", "json", "csv", "text"
_APPLIED_SETTINGS = {*OPTION_SETTINGS, "do_sample", "temperature", "eos_token_id"}
_ROW_OPTIONS = {
    *("max_new_tokens", "max_tokens", "max_completion_tokens", "min_new_tokens", "temperature"),
    *("top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("logit_bias", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens", "seed"),
    *("logprobs", "n", "chat", "chat_template", "chat_template_kwargs", "images"),
}
# Options that version 1 lacked. The changelog's upgrade steps use them, so a job may gain them.
_LATER_OPTIONS = {
    *("option_fields", "data_fields"),
    *("parse_special_tokens", "generation_config", "template_date"),
}
_MOST_WORDS_IN_A_NAME = 4


def migrate(manifest: Manifest | None, input: str, format: str | None) -> Manifest | None:
    """Returns the manifest in version 2, or None if the job has no answer to keep.

    `format` is the user's option, if they gave it.
    """
    if manifest is None or manifest.format_version == FORMAT_VERSION:
        return manifest
    if manifest.rows == manifest.failed:
        return None
    file = _as_it_was_read(input, manifest.identity["input"])
    if file is None:
        # The input has changed. The stored digest is kept, so that `taken_up` refuses the job.
        return replace(manifest, format_version=FORMAT_VERSION)
    if file.format == "csv" and format == "quoted-csv":
        file = replace(file, format="quoted-csv")
    keys = {key for row in file.rows() if isinstance(row.value, Mapping) for key in row.value}
    if file.format == "csv" and format is None:
        _refuse_prose_as_header(keys, input)
    logger.info("An earlier release began this job, and read its input as %s", file.format)

    options = {key for key in keys if re.sub(r"[\s-]+", "_", key.strip().lower()) in _ROW_OPTIONS}
    data = {key for key in keys - options if key.lower() not in ("id", *PROMPT_KEYS)}
    inherited = {"format": file.format, "compression": file.compression}
    return replace(
        manifest,
        format_version=FORMAT_VERSION,
        identity=manifest.identity | {"input": digest_rows(file.rows())},
        inherited=inherited | {"option_fields": sorted(options), "data_fields": sorted(data)},
        begun={},  # unfinished answers are dropped, since their prompts may have been misread
    )


def _as_it_was_read(name: str, digest: str) -> InputFile | None:
    """Finds the format and compression under which the file's rows have the stored digest."""
    for compression, format in itertools.product(("infer", "gzip", None), _FORMATS):
        file = InputFile(name, format, compression, version_1_rows=True)
        with contextlib.suppress(PromptError):
            if digest_rows(file.rows(plain_csv=True)) == digest:
                return file
    return None


def _refuse_prose_as_header(names: set[str], input: str) -> None:
    """Version 1 took text for a table if its first line had a comma and a word such as "turns"."""
    is_prose = any(len(name.split()) > _MOST_WORDS_IN_A_NAME for name in names)
    if is_prose and not re.search(r"\.[ct]sv(\.gz)?$", input, re.IGNORECASE):
        raise OptionError(
            f"An earlier release began this job, and read {input} as a table. If it is one, give "
            "--format csv to resume. If not, its prompts were cut at their commas: choose another "
            "output."
        )


def inherited_source(
    manifest: Manifest, name: str, shard: tuple[int, int], given: FieldRules
) -> InputShard:
    """The input as version 1 read it. The user's `given` rules override the inherited ones."""
    inherited = manifest.inherited
    rules = replace(
        given,
        option_fields=given.option_fields.union(inherited["option_fields"]),
        data_fields=given.data_fields.union(set(inherited["data_fields"]) - given.option_fields),
        first_prompt_wins=True,
    )
    file = InputFile(name, inherited["format"], inherited["compression"], version_1_rows=True)
    return InputShard(file, shard, rules)


def with_later_options(manifest: Manifest, identity: Mapping[str, Any]) -> Manifest:
    """Adds to the job's identity those of `_LATER_OPTIONS` that are given for the first time."""
    later = {name: identity[name] for name in identity.keys() & _LATER_OPTIONS}
    return replace(manifest, identity=later | manifest.identity)


def version_1_changes(generation_config: HFConfig) -> dict[str, Any]:
    """The changes under which a generation config gives the defaults of version 1."""
    is_own_file = generation_config.origin.endswith("generation_config.json")
    kept = _APPLIED_SETTINGS if is_own_file else set()
    changes: dict[str, Any] = dict.fromkeys(generation_config.values.keys() - kept)
    # Even OpenAI requests were greedy, unless the checkpoint turned sampling on.
    return changes | {"do_sample": is_own_file and generation_config.flag("do_sample")}
