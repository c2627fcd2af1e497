"""Which of a program's results the host reads. Across hosts, each such read is a program too."""

from typing import Any

from specjax.core.tree import Tree
from specjax.decode.round import RoundOutput
from specjax.engine.runner.program_keys import Kind, Phase, ProgramKey

_LAST_PHASES = None, Phase.COMMIT, Phase.VERIFY_CONSTRAINED, Phase.FINISH, Phase.FINISH_CONSTRAINED


def of_round(output: RoundOutput) -> list[Any]:
    return [output.tokens, output.num_tokens, output.path, output.tree.count]


def of_drafts(tree: Tree) -> list[Any]:
    return [tree.tokens, tree.parents, tree.count]


def of_logprobs(found: Any) -> list[Any]:
    return [found.chosen, found.top_tokens, found.top_logprobs]


def of_program(key: ProgramKey, results: Any) -> list[Any]:
    if key.kind == Kind.ENCODER:
        return [results]
    if key.kind in (Kind.LOGPROBS, Kind.PROMPT_LOGPROBS):
        return of_logprobs(results)
    if key.phase == Phase.DRAFT_CONSTRAINED:
        return of_drafts(results[1].tree)
    if key.kind in (Kind.ROUND, Kind.MIXED) and key.phase in _LAST_PHASES:
        return of_round(results[1])
    return []
