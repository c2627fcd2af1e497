"""Fetches a round's trees for the requests that keep a trace."""

from typing import Any

import numpy as np

from specjax.core.parallel.devices import Devices
from specjax.core.tree_shape import token_paths
from specjax.decode.round import Drafted, RoundOutput
from specjax.engine.outputs.results import TracedRound
from specjax.engine.runner.program_keys import Kind, ProgramKey
from specjax.engine.runner.programs import Programs
from specjax.engine.scheduling.batch import ScheduledRound


class PendingTrace:
    """`drafted` is None for a round of plain decoding."""

    def __init__(
        self,
        programs: Programs,
        devices: Devices,
        round: ScheduledRound,
        drafted: Drafted | None,
        output: RoundOutput,
    ) -> None:
        arrays = {"tokens": output.tree.tokens, "parents": output.tree.parents}
        if drafted:
            program = programs[ProgramKey(Kind.TRACE, round.context, round.size, round.plan.shape)]
            arrays["of_nodes"], arrays["of_new_tokens"] = program(drafted.sequences, output)
            proposal = drafted.proposal
            if proposal.confidences is not None:
                arrays["proposed_tokens"] = proposal.tree.tokens
                arrays["proposed_parents"] = proposal.tree.parents
                arrays["confidences"] = proposal.confidences
        self._names = list(arrays)
        self._fetched = devices.fetch(list(arrays.values()))

    def read(self, replica: int, row: int, nodes: int, is_constrained: bool) -> TracedRound:
        """A grammar rebuilds its tree, so the drafter has not judged its nodes."""
        arrays = zip(self._names, self._fetched[replica], strict=True)
        own = {name: np.asarray(array)[row].tolist() for name, array in arrays}
        tokens = own["tokens"][:nodes]
        parents = own["parents"][:nodes]
        confidences = None
        if "confidences" in own and not is_constrained:
            by_path = _confidence_by_path(own)
            confidences = [by_path[path] for path in token_paths(tokens, parents)]
        return TracedRound(
            tokens,
            parents,
            confidences,
            probabilities=[1.0, *own.get("of_nodes", [])[1:nodes]],
            path=[],
            new_tokens=[],
            new_probabilities=own.get("of_new_tokens"),
        )


def _confidence_by_path(own: dict[str, list[Any]]) -> dict[tuple[int, ...], float]:
    """Trimming reorders the nodes, so they are found by their tokens. The first copy counts."""
    paths = token_paths(own["proposed_tokens"], own["proposed_parents"])
    by_path: dict[tuple[int, ...], float] = {(): 1.0}
    for path, confidence in zip(paths, own["confidences"], strict=True):
        by_path.setdefault(path, confidence)
    return by_path
