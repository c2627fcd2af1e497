"""Writes a trace as one page, which has no scripts and loads nothing."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2

from specjax.checkpoints.tokenizer import Tokenizer
from specjax.engine.outputs.results import Result, TracedRound
from specjax.utils.errors import OptionError, show
from specjax.utils.files import local_folder, make_folder, replacing
from specjax.utils.text import escape_controls

_TEMPLATE = Path(__file__).with_suffix(".html")
_BEGINNING = b'<!DOCTYPE html>\n<meta name="generator" content="specjax trace">'


class _Row(NamedTuple):
    kind: str  # its CSS class
    branches: str
    text: str
    confidence: float | None = None
    probability: float | None = None


class _Round(NamedTuple):
    drafted_text: str
    own_text: str
    drafted: int
    accepted: int
    rows: list[_Row]


def claim_page(name: str) -> Path:
    """Checks that the page can be written, and that it would replace only an earlier trace."""
    path = local_folder("--trace", name)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise OptionError(f"--trace must name a file that ends in .html, but got {show(name)}.")
    make_folder("--trace", path.parent)
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(_BEGINNING)) not in (b"", _BEGINNING):
                raise OptionError(f"{path} exists, and is not a trace. Choose another name.")
    return path


def write_page(path: Path, result: Result, tokenizer: Tokenizer, **words: str) -> None:
    """`words` are the page's `model` and `drafter`."""
    template = jinja2.Environment(autoescape=True).from_string(_TEMPLATE.read_text("utf-8"))
    page = template.render(
        {name: escape_controls(text) for name, text in words.items()},
        result=result,
        prompt=escape_controls(tokenizer.decode(result.prompt_token_ids)),
        rounds=list(_rounds(result.trace or [], tokenizer)),
    )
    with replacing(path) as temporary:
        temporary.write_bytes(page.encode(errors="backslashreplace"))


def _rounds(trace: list[TracedRound], tokenizer: Tokenizer) -> Iterator[_Round]:
    # A character belongs to the token that completes it.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def text_of(tokens: list[int]) -> str:
        return escape_controls(decoder.decode(b"".join(map(tokenizer.token_bytes, tokens))))

    for each in trace:
        accepted = len(each.path)
        drafted_text = text_of(each.new_tokens[:accepted])
        own_text = text_of(each.new_tokens[accepted:])
        yield _Round(drafted_text, own_text, len(each.tokens) - 1, accepted, _rows(each, tokenizer))


def _rows(traced: TracedRound, tokenizer: Tokenizer) -> list[_Row]:
    """The tree, depth first. The target's own token is the last child of the accepted path."""
    size = len(traced.tokens)
    own = traced.new_tokens[len(traced.path) :]
    tokens = [*traced.tokens, *own]
    parents = [*traced.parents, [0, *traced.path][-1]]

    def quoted(node: int) -> str:
        text = tokenizer.token_bytes(tokens[node]).decode(errors="replace")
        return escape_controls(json.dumps(text, ensure_ascii=False))

    def row_of(node: int, branches: str) -> _Row:
        if node == size:
            probability = traced.new_probabilities[-1] if traced.new_probabilities else None
            return _Row("own", branches, quoted(node), probability=probability)
        confidence = traced.confidences[node] if traced.confidences else None
        kind = "kept" if node in traced.path else "rejected"
        return _Row(kind, branches, quoted(node), confidence, traced.probabilities[node])

    def below(parent: int, indent: str) -> Iterator[_Row]:
        children = [node for node in range(1, len(tokens)) if parents[node] == parent]
        for child in children:
            is_last = child == children[-1]
            yield row_of(child, indent + ("└ " if is_last else "├ "))
            yield from below(child, indent + ("  " if is_last else "│ "))

    return [_Row("root", "", quoted(0)), *below(0, "")]
