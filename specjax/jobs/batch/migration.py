"""Brings a manifest of version 1 to version 2, so that its job resumes with its finished rows.

Such a job found its input's format by looking at the content, and applied fewer of the checkpoint's
settings. It keeps both, as the manifest's `inherited`, so that its rows are all answered alike.
"""

import contextlib
import itertools
import logging
from dataclasses import replace
from typing import Any

from specjax.checkpoints.settings import Settings
from specjax.core.errors import OptionError, PromptError
from specjax.data.files import FORMATS
from specjax.engine.generation_config import OPTION_SETTINGS
from specjax.jobs.batch.manifest import FORMAT_VERSION, Manifest
from specjax.jobs.batch.source import InputFile, digest_rows

logger = logging.getLogger("specjax")

_APPLIED_SETTINGS = {*OPTION_SETTINGS, "do_sample", "temperature", "eos_token_id"}


def migrate(manifest: Manifest | None, input: str, output: str) -> Manifest | None:
    """None if there is no answer to keep."""
    if manifest is None or manifest.format_version == FORMAT_VERSION:
        return manifest
    if manifest.rows == manifest.failed:
        return None
    file = _as_it_was_read(input, manifest.identity["input"])
    if file is None:
        return replace(manifest, format_version=FORMAT_VERSION)  # refused, as of another input
    _check_finished_rows(file, manifest, output)
    logger.info("An earlier release began this job, and read its input as %s", file.format)
    return replace(
        manifest,
        format_version=FORMAT_VERSION,
        identity=manifest.identity | {"input": digest_rows(file.rows())},
        inherited={"format": file.format, "compression": file.compression},
        begun={},  # their prompts may have been misread
    )


def _as_it_was_read(name: str, digest: str) -> InputFile | None:
    for compression, format in itertools.product(("infer", "gzip", None), FORMATS):
        file = InputFile(name, format, compression, joins_arrays=True)
        with contextlib.suppress(PromptError):
            if digest_rows(file.rows(plain_csv=True)) == digest:
                return file
    return None


def _check_finished_rows(file: InputFile, manifest: Manifest, output: str) -> None:
    """Where version 1 merged lines into one row, the later rows have other numbers now."""
    first, step = manifest.identity["shard"]
    pairs = zip(file.rows(plain_csv=True), file.rows(), strict=False)
    for number, (before, now) in enumerate(itertools.islice(pairs, first, None, step)):
        if number == manifest.rows:
            return
        if before.line != now.line or (now.problem and not before.problem):
            raise OptionError(
                f"From line {number + 1} on, {output} has answers to rows of {file.name} that an "
                "earlier release misread. Delete the lines from there on to resume, or choose "
                "another output."
            )


def inherited_input(manifest: Manifest, name: str) -> InputFile:
    inherited = manifest.inherited
    return InputFile(name, inherited["format"], inherited["compression"], joins_arrays=True)


def version_1_changes(generation_config: Settings) -> dict[str, Any]:
    """The changes under which a generation config gives the defaults of version 1."""
    changes: dict[str, Any] = dict.fromkeys(generation_config.values.keys() - _APPLIED_SETTINGS)
    # OpenAI requests too were greedy unless the checkpoint turned sampling on.
    return changes | {"do_sample": generation_config.flag("do_sample")}
