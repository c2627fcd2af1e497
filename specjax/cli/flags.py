"""The options of engines and requests as flags. An absent flag leaves its option unset."""

import argparse
import contextlib
import json
import os
from typing import Any

from specjax.data.files import FORMATS
from specjax.decode.acceptance import RULES
from specjax.drafters.registry import NAMED, Draft
from specjax.engine.inputs.options import as_list
from specjax.ops.pallas import kernels as pallas
from specjax.ops.platforms.select import platform_names
from specjax.utils.errors import show

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFTERS = (
    f"{', '.join(NAMED)}, mtp, a hub id, a folder or module:Class[@FOLDER]; "
    "A+B joins two (default: auto)"
)
PROMPTS = "a .jsonl, .json, .csv, .tsv or .txt file"
TREES = "a tree, such as dynamic:7, '[(0,), (1,), (0, 0)]' or '{0: [1, 2], 1: [3]}'"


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
    group.add_argument("--drafter", type=drafter_names, help=DRAFTERS)
    group.add_argument(
        "--drafter-options", type=json_object, metavar="JSON", help='such as \'{"rope": "target"}\''
    )


def with_options(drafter: Any, own: dict[str, Any]) -> Any:
    """They belong to the first drafter, if several are joined."""
    if not own:
        return drafter
    first, *others = as_list(drafter)
    return [Draft(first, **own), *others] if others else Draft(first, **own)


def merge_drafter_options(options: dict[str, Any]) -> None:
    if own := options.pop("drafter_options", None):
        options["drafter"] = with_options(options.get("drafter", "auto"), own)


def add_drafting_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("drafting")
    add_drafter_flags(group)
    add = group.add_argument
    add("--num-speculative-tokens", type=int, metavar="K", help="draft a chain of K tokens")
    add("--tree", help=TREES)
    add("--acceptance", help=f"{', '.join(RULES)} (default: match)")


def add_model_flags(parser: argparse.ArgumentParser, runs: bool = True) -> Any:
    """`runs` is whether the command runs the model."""
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--model", default=DEFAULT_MODEL, help="a hub id or a folder (default: %(default)s)")
    add("--revision", help="the model's branch, tag or commit on the hub")
    add("--dtype", help="float32, bfloat16 or float16 (default: the checkpoint's)")
    add("--quantize", metavar="int8", help="hold the weights in 8 bits")
    add("--kv-dtype", help="int8 halves the cache (default: --dtype)")
    add("--max-model-len", type=int, metavar="N", help="most tokens in prompt and answer together")
    add("--cache-bytes", type=int, metavar="N", help="most memory for a device's cache")
    attentions = (name for name in pallas.NAMES if runs or "interpret" not in name)
    add("--attention", help=f"{', '.join(attentions)} (default: auto)")
    add("--tensor-parallel", type=int, metavar="N", help="cut the model among N devices")
    add("--platform-options", type=json_object, metavar="JSON", help="Neuron's own settings")
    if runs:
        add("--data-parallel", type=int, metavar="N", help="copies of it (default: as many as fit)")
        add("--platform", help=f"{', '.join(platform_names())} (default: auto)")
        add("--lora", metavar="ADAPTER", help="a PEFT adapter to merge: a hub id or a folder")
    return group


def add_sampling_flags(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group(
        "sampling", "Defaults come from the model's generation config."
    )
    add = group.add_argument
    add("--max-new-tokens", type=int, metavar="N", help="stop after N tokens")
    add("--min-new-tokens", type=int, metavar="N", help="do not stop before N tokens")
    add_filter_flags(group)
    add("--frequency-penalty", type=float, metavar="X", help="0 is off")
    add("--presence-penalty", type=float, metavar="X", help="0 is off")
    add("--logit-bias", type=json_object, metavar="JSON", help="such as '{\"504\": -100}'")
    add("--stop", action="append", metavar="TEXT", help="stop before this text; repeatable")
    add("--stop-token-ids", type=int, nargs="+", metavar="ID", help="stop at these tokens too")
    add("--ignore-eos", action="store_true", help="go on past the model's end of text")
    add("--skip-special-tokens", action=argparse.BooleanOptionalAction, help="on by default")
    add_template_flags(group)
    return group


def add_filter_flags(group: Any) -> None:
    add = group.add_argument
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens; 0 or -1 is off")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that add up to P")
    add("--min-p", type=float, metavar="P", help="drop tokens below P times the likeliest")
    add("--repetition-penalty", type=float, metavar="X", help="1 is off")


def add_template_flags(group: Any) -> None:
    add = group.add_argument
    add("--chat-template", metavar="JINJA", help="replaces the model's template")
    add("--chat-template-kwargs", type=json_object, metavar="JSON", help="the template's variables")
    add("--tools", type=json_array, metavar="JSON", help="functions that the model may call")
    add("--template-date", metavar="DATE", help="for a template that prints one (default: today)")
    add(
        "--parse-special-tokens",
        action="store_true",
        help="let text such as <|im_end|> in a message become that token",
    )
    add(
        "--generation-config",
        type=json_object,
        metavar="JSON",
        help="changes to the model's, such as '{\"num_beams\": null}'",
    )


def add_file_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the prompts").add_argument
    add("--format", help=f"{', '.join(FORMATS)} (default: by the file's name)")
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    add("--option-fields", **names, help="fields such as Temperature that are a row's options")
    add("--data-fields", **names, help="fields that are only data, whatever their names")


def add_batch_flag(group: Any) -> None:
    group.add_argument(
        "--max-num-seqs", type=int, metavar="N", help="most sequences in a replica's batch"
    )


def add_seed_flags(group: Any) -> None:
    group.add_argument("--temperature", type=float, metavar="T", help="0 is greedy")
    group.add_argument("--seed", type=int, help="makes sampling repeatable")
