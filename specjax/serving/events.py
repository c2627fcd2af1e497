"""A streamed response, as server-sent events."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from specjax.engine.outputs.results import Piece
from specjax.openai_format.chunks import ChoiceStream
from specjax.openai_format.responses import Response
from specjax.serving.errors import to_json
from specjax.utils.errors import OptionError, check_flag, show


class StreamOptions(NamedTuple):
    include_usage: bool  # in a last chunk
    continuous_usage_stats: bool  # in every chunk

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> "StreamOptions | None":
        """None if the request asks for no stream."""
        if not _flag(body, "stream"):
            return None
        options = body.get("stream_options")
        if not isinstance(options, Mapping | None):
            raise OptionError(f"stream_options must be an object, but got {show(options)}.")
        return cls(*(_flag(options or {}, name) for name in cls._fields))


def _flag(values: Mapping[str, Any], name: str) -> bool:
    return values.get(name) is not None and check_flag(name, values[name])


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def usage_of(response: Response) -> dict[str, Any]:
    """With the cached tokens, which a batch job leaves out since they differ when it resumes."""
    firsts = response.answers[:: response.samples_per_prompt]
    details = {"cached_tokens": sum(answer.stats.shared_tokens for answer in firsts)}
    return response.usage() | {"prompt_tokens_details": details}


class EventWriter:
    def __init__(self, response: Response, options: StreamOptions) -> None:
        self._response = response
        self._options = options
        self._head = response.head(is_chunk=True)
        self._choices: dict[int, ChoiceStream] = {}

    def write(self, piece: Piece) -> bytes:
        """Call it between two steps, since it reads the answer."""
        if piece.index not in self._choices:
            self._choices[piece.index] = ChoiceStream(self._response, piece.index)
        chunk = self._head | {"choices": [self._choices[piece.index].choice(piece)]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._response.usage()
        return event(to_json(chunk))

    def end(self) -> bytes:
        done = event(b"[DONE]")
        if not self._options.include_usage:
            return done
        usage = self._head | {"choices": [], "usage": usage_of(self._response)}
        return event(to_json(usage)) + done
