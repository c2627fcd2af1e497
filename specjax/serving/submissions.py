"""Turns an HTTP request's body into answers that are ready to run. Every host does the same."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from specjax.engine.inputs.processor import InputProcessor
from specjax.engine.inputs.prompts import Request
from specjax.engine.outputs.request_state import RequestState
from specjax.openai_format.requests import OpenAIRequest, read_body
from specjax.utils.errors import OptionError, PromptError, check_integer, summary

MAX_NESTING = 100
MAX_LOGPROBS = 20  # alternatives, as in OpenAI's API
REFUSED_FIELDS = {
    "chat_template": "A request cannot set a chat template. The server takes --chat-template.",
    "images": "A request cannot name a file. Put an image in a message, as an 'image_url'.",
}


class Submission(NamedTuple):
    """All that a request's answers depend on, in a form that can be sent as JSON."""

    body: Any
    is_chat: bool
    user: str | None  # a hash of the API key
    defaults: dict[str, Any]  # options that the first host chose, such as a random seed

    def read(self) -> OpenAIRequest:
        if isinstance(self.body, Mapping):
            name = "top_logprobs" if self.is_chat else "logprobs"
            check_integer(name, self.body.get(name) or 0, 0, MAX_LOGPROBS)
            for name, reason in REFUSED_FIELDS.items():
                if self.body.get(name) is not None:
                    raise OptionError(reason)
        request = read_body(self.body, self.is_chat)
        if "chat_template" in request.options.get("chat_template_kwargs", ()):
            raise OptionError(REFUSED_FIELDS["chat_template"])
        return request


def parse_json(data: bytes) -> Any:
    too_deep = PromptError(f"The body's JSON is nested more than {MAX_NESTING} deep.")
    try:
        body = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise PromptError(f"The body is not valid JSON ({summary(error)}).") from error
    level = _containers([body])
    for _ in range(MAX_NESTING):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = _containers(itertools.chain.from_iterable(children))
    if level:
        raise too_deep
    return body


def _containers(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, dict | list)]


@dataclass(frozen=True)
class Preparer:
    processor: InputProcessor
    defaults: Mapping[str, Any]  # the server's own options for all requests

    def prepare(self, submission: Submission, request: OpenAIRequest) -> list[RequestState]:
        options = {**self.defaults, **submission.defaults, **request.options}
        variables = "chat_template_kwargs"
        options[variables] = {**self.defaults.get(variables, {}), **options.get(variables, {})}
        if submission.user:
            # A key's own salts divide it further, and can never name another key's.
            salts = json.dumps([submission.user, options.get("cache_salt")])
            options["cache_salt"] = hashlib.sha256(salts.encode()).hexdigest()
        try:
            return self.processor.prepare(list(map(Request, request.prompts)), options)
        except RecursionError:
            raise PromptError("JSON in one of the request's strings is nested too deep.") from None
