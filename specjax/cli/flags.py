"""The options of engines and requests as flags. An absent flag leaves its option unset."""

import argparse
import collections.abc
import contextlib
import json
import os
import typing
from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Any

from specjax.data.files import FORMATS
from specjax.drafters.choice import Draft
from specjax.engine.config import DECLARED_ENGINE_OPTIONS, TARGET_OPTIONS, DraftingConfig
from specjax.engine.inputs.options import (
    DECLARED_REQUEST_OPTIONS,
    JOB_OPTIONS,
    LOGPROB_OPTIONS,
    PROMPT_OPTIONS,
    as_list,
)
from specjax.ops.pallas.select import NAMES as ATTENTION_NAMES
from specjax.ops.platforms.select import platform_names
from specjax.utils.errors import show

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPTS = "a .jsonl, .json, .csv, .tsv, .txt or .parquet file"

_DECLARED = DECLARED_ENGINE_OPTIONS | DECLARED_REQUEST_OPTIONS
_TEMPLATE_OPTIONS = (*(name for name in PROMPT_OPTIONS if name != "chat"), "generation_config")
# Commands differ in these, so each adds those that it has.
_PER_COMMAND = {"temperature", "seed", "n", "chat", "images", "max_num_seqs", *LOGPROB_OPTIONS}


def help_of(option: str) -> str:
    return _DECLARED[option].spec.help


def add_option_flags(group: Any, options: Iterable[str], **overrides: Any) -> None:
    """Adds a flag for each option, as its declaration describes it."""
    for option in options:
        annotation, spec = _DECLARED[option]
        arguments = _parsing_of(annotation) | {"help": spec.help}
        if spec.metavar:
            arguments["metavar"] = spec.metavar
        group.add_argument(f"--{option.replace('_', '-')}", **arguments | overrides)


def _parsing_of(annotation: Any) -> dict[str, Any]:
    """How argparse reads a value of this type. Text is left as it is, for the option's check."""
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    types = set(typing.get_args(annotation) if is_union else [annotation]) - {NoneType}
    origins = set(map(typing.get_origin, types))
    if types == {bool}:
        return {"action": argparse.BooleanOptionalAction}
    if types == {int}:
        return {"type": int, "metavar": "N"}
    if types == {float}:
        return {"type": float, "metavar": "X"}
    if types == {collections.abc.Sequence[int]}:
        return {"type": int, "nargs": "+"}
    if types == {collections.abc.Sequence[str]}:
        return {"nargs": "+", "action": _SpaceSeparated}
    if types == {str, collections.abc.Sequence[str]}:
        return {"action": "append"}
    if origins == {collections.abc.Mapping}:
        return {"type": json_object, "metavar": "JSON"}
    if origins == {collections.abc.Sequence}:
        return {"type": json_array, "metavar": "JSON"}
    return {}


class _SpaceSeparated(argparse.Action):
    """Stores a list. It refuses `yes,no`, which would otherwise be taken for one value."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        if len(values) == 1 and "," in values[0]:
            parser.error(f"{flag} takes its values apart, with spaces between them and no commas.")
        setattr(namespace, self.dest, values)


def _json(text: str, kind: type, name: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), kind):
            return found
    raise argparse.ArgumentTypeError(f"expected a JSON {name}, but got {show(text)}")


def json_object(text: str) -> dict[str, Any]:
    return _json(text, dict, "object")


def json_array(text: str) -> list[Any]:
    return _json(text, list, "array")


def drafter_names(text: str) -> str | list[str]:
    return text.split("+") if "+" in text and not os.path.exists(text) else text


def add_drafter_flags(group: Any) -> None:
    add_option_flags(group, ["drafter"], type=drafter_names)
    group.add_argument(
        "--drafter-options", type=json_object, metavar="JSON", help='such as \'{"rope": "target"}\''
    )


def with_options(drafter: Any, drafter_options: dict[str, Any]) -> Any:
    """If several drafters are joined, the options belong to the first."""
    if not drafter_options:
        return drafter
    first, *others = as_list(drafter)
    first = Draft(first, **drafter_options)
    return [first, *others] if others else first


def merge_drafter_options(options: dict[str, Any]) -> None:
    if drafter_options := options.pop("drafter_options", None):
        options["drafter"] = with_options(options.get("drafter", "auto"), drafter_options)


def add_drafting_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("drafting")
    add_drafter_flags(group)
    add_option_flags(group, (name for name in DraftingConfig.__annotations__ if name != "drafter"))


def add_model_flags(parser: argparse.ArgumentParser, runs: bool = True) -> Any:
    """`runs` is whether the command runs the model."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", default=DEFAULT_MODEL, help="a hub id or a folder (default: %(default)s)"
    )
    attentions = [name for name in ATTENTION_NAMES if runs or "interpret" not in name]
    choices = {"attention": attentions, "platform": platform_names()}
    left_out = _PER_COMMAND if runs else _PER_COMMAND | {"data_parallel", "platform", "lora"}
    for option in TARGET_OPTIONS:
        if option in left_out:
            continue
        listed = f"; one of {', '.join(choices[option])}" if option in choices else ""
        add_option_flags(group, [option], help=help_of(option) + listed)
    return group


def add_sampling_flags(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group(
        "sampling", "Defaults come from the model's generation config."
    )
    left_out = {*_PER_COMMAND, *_TEMPLATE_OPTIONS}
    add_option_flags(group, (name for name in JOB_OPTIONS if name not in left_out))
    add_template_flags(group)
    return group


def add_filter_flags(group: Any) -> None:
    add_option_flags(group, ["top_k", "top_p", "min_p", "repetition_penalty"])


def add_template_flags(group: Any) -> None:
    add_option_flags(group, _TEMPLATE_OPTIONS)


def add_batch_flag(group: Any) -> None:
    add_option_flags(group, ["max_num_seqs"])


def add_seed_flags(group: Any) -> None:
    add_option_flags(group, ["temperature", "seed"])


def add_file_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the prompts").add_argument
    add("--format", help=f"{', '.join(FORMATS)} (default: by the file's name)")
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    add("--option-fields", **names, help="fields such as Temperature that are a row's options")
    add("--data-fields", **names, help="fields that are only data, whatever their names")
