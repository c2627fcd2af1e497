"""specjax as a model of lm-evaluation-harness, which the extra `eval` installs.

`python -m specjax.harness` is the harness's own command, with the model "specjax" added.
"""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

try:
    import lm_eval.models  # noqa: F401  (its own models load only into an empty registry)
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    advice = f"The harness needs {error.name}. Install specjax with the extra [eval]."
    if __name__ == "__main__":
        raise SystemExit(advice) from error
    raise ImportError(advice) from error

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.engine.engine import Engine
from specjax.engine.inputs.options import JOB_OPTIONS, Options
from specjax.engine.inputs.prompts import Request
from specjax.engine.outputs.results import succeeded
from specjax.engine.scoring import Score, ScoredText
from specjax.utils.errors import OptionError
from specjax.utils.progress import progress_bar

_REQUESTS_PER_SEAT = 16  # in one call of the engine; between calls, the progress bar moves
_HARNESS_OPTIONS = "batch_size", "max_batch_size", "device"  # it gives these to every model


@register_model("specjax")
class SpecjaxLM(TemplateLM):
    """Loads `pretrained`, a hub id or a folder, with the options of `Engine`."""

    def __init__(self, pretrained: str, seed: int | None = None, **options: Any) -> None:
        super().__init__()
        options = {name: each for name, each in options.items() if name not in _HARNESS_OPTIONS}
        checkpoint = Checkpoint.of_target(pretrained, options)
        self.engine = Engine(checkpoint, **options)
        self._name = checkpoint.name
        self._seed = secrets.randbits(48) if seed is None else seed
        self._encoder = self.engine.input_processor.encoder
        self._tokenizer = self._encoder.needs_tokenizer("an evaluation")

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int | None:
        bos_id = self._tokenizer.bos_id
        return self.eot_token_id if bos_id is None else bos_id

    @property
    def max_length(self) -> int:
        return self.engine.max_model_len

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **unused: Any
    ) -> list[int]:
        return self._tokenizer.encode(string, add_special_tokens is not False)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._tokenizer.chat_template(None, has_tools=False) if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = Options(
            continue_final_message=not add_generation_prompt, parse_special_tokens=True
        )
        return self._encoder.chats.render(chat_history, options)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **unused: Any
    ) -> list[tuple[float, bool]]:
        scores = self._score([(context, continuation) for _, context, continuation in requests])
        results = [(score.logprob, score.is_greedy) for score in scores]
        for (texts, _, _), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        # A window is followed by its last token, which must fit in the context too.
        window_length = self.max_length - 1
        windows = []
        owners = []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, window_length, 1):
                windows.append(make_disjoint_window(window))
                owners.append(index)
        totals = [0.0] * len(requests)
        for owner, score in zip(owners, self._score(windows), strict=True):
            totals[owner] += score.logprob
        return totals

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[Score]:
        """A context that is too long loses its beginning."""
        texts = []
        for context, continuation in pairs:
            if len(continuation) >= self.max_length:
                raise OptionError(
                    f"A continuation has {len(continuation)} tokens, but max_model_len is "
                    f"{self.max_length}. Raise it."
                )
            tokens = [*context, *continuation][-self.max_length :]
            texts.append(ScoredText(tokens, len(tokens) - len(continuation)))
        return self._in_slices("Scoring", self.engine.score_texts, texts)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        own = [self._request(index, *each.args) for index, each in enumerate(requests)]
        results = self._in_slices("Answering", self.engine.generate, own)
        texts = [succeeded(result).text for result in results]
        for request, text in zip(requests, texts, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, text)
        return texts

    def _request(self, index: int, context: str, settings: Mapping[str, Any]) -> Request:
        options = dict(normalize_gen_kwargs(dict(settings)))
        if not options.pop("do_sample"):
            options["temperature"] = 0
        options["stop"] = [text for text in options.pop("until") if text]
        options["max_new_tokens"] = options.pop("max_gen_toks")
        options.setdefault("seed", self._seed + index)
        others = {name: options.pop(name) for name in options.keys() - set(JOB_OPTIONS)}
        options["generation_config"] = others  # such as num_beams, which are transformers'
        room = self.max_length - options["max_new_tokens"]
        if room < 1:
            raise OptionError(
                f"max_gen_toks is {options['max_new_tokens']}, which leaves no room for a prompt "
                f"in max_model_len={self.max_length}. Lower it."
            )
        return Request(self.tok_encode(context)[-room:], **options)

    def _in_slices(self, title: str, run: Any, items: Sequence[Any]) -> list[Any]:
        size = _REQUESTS_PER_SEAT * self.engine.seats
        results: list[Any] = []
        with progress_bar(title, len(items), unit=" requests") as bar:
            for start in range(0, len(items), size):
                results += run(items[start : start + size])
                bar.update(len(results) - bar.n)
        return results


if __name__ == "__main__":
    cli_evaluate()
