"""A benchmark's prompts: which are taken, and the request for each of their turns."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.row_prompts import conversation
from specjax.data.workloads import Task, encode_requests
from specjax.engine.inputs.options import as_list
from specjax.engine.inputs.prompts import Request
from specjax.models.loading.load import abstract_model
from specjax.utils.errors import OptionError, check_choice

# Spec-Bench's leaderboard counts MT-Bench's eight categories as one group, beside five others.
_MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}
_OTHER_GROUPS = {"translation", "summarization", "qa", "math_reasoning", "rag"}


def in_leaderboard_groups(tasks: list[Task]) -> list[Task]:
    """Leaves a file alone unless its categories are Spec-Bench's."""
    found = {task.category for task in tasks}
    if not _OTHER_GROUPS < found <= _MT_BENCH | _OTHER_GROUPS:
        return tasks
    return [
        task._replace(category="mt_bench") if task.category in _MT_BENCH else task for task in tasks
    ]


def filter_by_category(tasks: list[Task], categories: Any) -> list[Task]:
    if categories is None:
        return tasks
    known = tuple(dict.fromkeys(task.category for task in tasks))
    names = as_list(categories)
    if not names:
        names = [""]  # so that an empty list is refused like an unknown name
    wanted = [check_choice("Each of categories", name, known) for name in names]
    return [task for task in tasks if task.category in wanted]


class Workload:
    def __init__(
        self, tasks: list[Task], target: Checkpoint, options: Mapping[str, Any], all_turns: bool
    ) -> None:
        self.tasks = tasks if all_turns else [task._replace(follow_ups=()) for task in tasks]
        self._target = target
        self._options = options
        self._openings, self.max_model_len = encode_requests(tasks, target, options)
        if any(task.follow_ups for task in self.tasks):
            if not options["chat"]:
                raise OptionError("all_turns needs the chat template. Leave out --raw.")
            self.max_model_len = self._room_for_all_turns()

    def _room_for_all_turns(self) -> int:
        """An answer's text may be read back as more tokens, so it gets twice its limit."""
        limit = self._target.max_length or abstract_model(self._target.config)[0].context_length
        longest = self.max_model_len
        for task in self.tasks:
            answers = ["."] * len(task.follow_ups)
            _, length = encode_requests([_continued(task, answers)], self._target, self._options)
            longest = max(longest, length + 2 * len(answers) * self._options["max_new_tokens"])
        return min(longest, limit)

    @property
    def sha256(self) -> str:
        prompts = [
            [*opening.prompt, *opening.options.get("images", ()), *task.follow_ups]
            for opening, task in zip(self._openings, self.tasks, strict=True)
        ]
        return hashlib.sha256(repr(prompts).encode()).hexdigest()

    def request(self, index: int, answers: Sequence[str]) -> Request | None:
        """The turn that follows these answers to a prompt, if it has one."""
        task = self.tasks[index]
        if not answers:
            return self._openings[index]
        if len(answers) > len(task.follow_ups):
            return None
        (request,), _ = encode_requests([_continued(task, answers)], self._target, self._options)
        return request


def _continued(task: Task, answers: Sequence[str]) -> Task:
    return task._replace(prompt=conversation([task.prompt, *task.follow_ups], answers))
