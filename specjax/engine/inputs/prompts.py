"""The forms of a prompt, and how each becomes token ids."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import jax
import numpy as np

from specjax.checkpoints.tokenizer import Tokenizer
from specjax.engine.inputs.chat.control_tokens import without_marks
from specjax.engine.inputs.chat.template import ChatEncoder
from specjax.engine.inputs.images import ImageInput, read_image
from specjax.engine.inputs.options import Options, RequestOptions, check_options
from specjax.models.target import Vision
from specjax.ops.api import AheadOfTime
from specjax.utils.errors import OptionError, PromptError, is_integer, show

# A text, token ids, or chat messages.
PlainPrompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Request:
    """A prompt with options of its own, which override those of the call."""

    def __init__(self, prompt: PlainPrompt | np.ndarray, **options: Unpack[RequestOptions]) -> None:
        self.prompt: Any = prompt
        self.options = check_options(options, "Request")

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Request({show(self.prompt)}{options})"


def _array_to_list(prompt: Any) -> Any:
    return prompt.tolist() if isinstance(prompt, np.ndarray | jax.Array) else prompt


def as_requests(prompts: Any) -> tuple[list[Request], bool]:
    """Makes a request of each prompt. Also returns whether `prompts` was a list of prompts."""
    prompts = _array_to_list(prompts)
    several = (
        isinstance(prompts, list | tuple)
        and len(prompts) > 0
        and isinstance(_array_to_list(prompts[0]), str | list | tuple | Request)
    )
    listed = prompts if several else [prompts]
    requests = [each if isinstance(each, Request) else Request(each) for each in listed]
    return requests, several


def pair_images(requests: list[Request], images: tuple[Any, ...]) -> list[Request]:
    """Pairs a call's prompts with its images. A single one of either goes with all the others."""
    count = max(len(requests), len(images))
    if not {len(requests), len(images)} <= {1, count}:
        raise OptionError(
            f"There are {len(images)} images for {len(requests)} prompts. Give one for each, or "
            "put each image in a Request with its prompt."
        )
    paired = []
    for index in range(count):
        request = requests[index % len(requests)]
        options = {"images": images[index % len(images)], **request.options}
        paired.append(Request(request.prompt, **options))
    return paired


def derive_seed(seed: int, index: int) -> int:
    """The seed of a call's sample number `index`. Seeded answers depend on this never changing.

    Index 0 keeps the seed. The others get 48 bits, which any JSON reader holds exactly.
    """
    if index == 0:
        return seed
    digest = hashlib.sha256(f"{seed}:{index}".encode()).digest()
    return int.from_bytes(digest[:6], "little")


def without_generation_prompt(options: Options) -> Options:
    """The options under which a chat template adds no generation prompt."""
    variables = {**options.chat_template_kwargs, "add_generation_prompt": False}
    return replace(options, chat_template_kwargs=variables)


def is_chat(prompt: Any, options: Options) -> bool:
    """Whether the prompt goes through the chat template."""
    if isinstance(prompt, str):
        return options.chat and not options.images
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _is_ids(prompt: Any) -> bool:
    if not isinstance(prompt, list | tuple):
        return False
    return not any(isinstance(item, Mapping) for item in prompt)


class PromptEncoder:
    """Turns prompts into token ids, and checks them against the model's and the engine's limits."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        max_model_len: int,
        vision: Vision | None = None,
        ahead: AheadOfTime | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._vision = vision
        self._bucketed = ahead is not None
        self._buckets = ahead.prompt_buckets if ahead else ()

    def read(self, prompt: Any, options: Options) -> tuple[list[int], ImageInput | None]:
        """The prompt's token ids, and its image if any. An image's placeholders come first."""
        vision = self._vision
        images = options.images
        prompt = _array_to_list(prompt)
        if options.tools and isinstance(prompt, str) and not is_chat(prompt, options):
            raise PromptError("Only a chat can have tools. Give messages, or turn chat on.")
        if options.continue_final_message and isinstance(prompt, str) and not options.chat:
            raise PromptError("Only a chat has a final message to continue. Give messages.")
        if not images:
            if vision and not _is_ids(prompt):
                raise PromptError("This model reads pages. Give each prompt one, as its 'images'.")
            return self.encode(prompt, options), None
        if not vision:
            raise PromptError("specjax gives this model only text. Leave out the images.")
        if len(images) > 1:
            raise PromptError(
                f"A prompt takes one image, but has {len(images)}. Give each its own."
            )
        if isinstance(prompt, str):
            prompt = self.encode_text(prompt or vision.prompt, add_special_tokens=False)
        if not _is_ids(prompt):
            raise PromptError(
                f"An image's prompt is a string or token ids, but got {show(prompt)}."
            )
        image = read_image(images[0], vision)
        if image.rows + len(prompt) > self._longest_prompt(options):
            raise self._too_long(f"{len(prompt)} tokens after the {image.rows} of its image")
        self._check_bucket(image.rows + len(prompt))
        return [vision.placeholder] * image.rows + self._checked(prompt, options), image

    def encode(self, prompt: Any, options: Options) -> list[int]:
        """The token ids of a prompt that has no image."""
        prompt = _array_to_list(prompt)
        if not isinstance(prompt, str | list | tuple):
            raise PromptError(
                "A prompt is a string, a list of chat messages, a list of token ids or a Request, "
                f"but got {show(prompt)}."
            )
        if prompt and is_chat(prompt, options):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            text = self.chats.render(messages, options)
            self._check_text(without_marks(text))
            prompt = self.chats.encode(text, options)
        elif prompt and isinstance(prompt, str):
            prompt = self.encode_text(prompt, add_special_tokens=True)
        return self._checked(prompt, options)

    def needs_tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise PromptError(
                f"This checkpoint has no tokenizer, which {purpose} needs. Add its tokenizer.json, "
                "or work with token ids."
            )
        return self._tokenizer

    @functools.cached_property
    def chats(self) -> ChatEncoder:
        return ChatEncoder(self.needs_tokenizer("a chat"))

    def encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        self._check_text(text)
        return self.needs_tokenizer("a text prompt").encode(text, add_special_tokens)

    def _check_text(self, text: str) -> None:
        tokenizer = self.needs_tokenizer("a text prompt")
        limit = self._max_model_len
        # Text that cannot fit is refused without the seconds that tokenizing it would take. The
        # first test only spares ordinary prompts the search for the longest token.
        if len(text) > 8 * limit and len(text) > tokenizer.longest_token * limit:
            raise self._too_long(f"{len(text)} characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            before = text[max(error.start - 20, 0) : error.start]
            raise PromptError(
                f"The prompt is not valid Unicode after {show(before)}. Save it as UTF-8."
            ) from error

    def _longest_prompt(self, options: Options) -> int:
        """One token is left for the answer, unless none is asked for."""
        return self._max_model_len if options.max_new_tokens == 0 else self._max_model_len - 1

    def _checked(self, tokens: Sequence[Any], options: Options) -> list[int]:
        if not tokens:
            raise PromptError("The prompt is empty. Give at least one token.")
        self._check_bucket(len(tokens))
        if len(tokens) > self._longest_prompt(options):
            raise self._too_long(f"{len(tokens)} tokens")
        for token in tokens:
            if not is_integer(token) or not 0 <= token < self._vocab_size:
                raise PromptError(
                    f"The prompt holds {show(token)}, but the token ids of this model's vocabulary "
                    f"are the integers from 0 to {self._vocab_size - 1}."
                )
        return list(map(int, tokens))

    def _check_bucket(self, length: int) -> None:
        largest = max(self._buckets, default=length)
        if length > largest:
            raise PromptError(
                f"The prompt has {length} tokens, but the largest context-length bucket holds "
                f"{largest}. Shorten it, or start the engine with a larger bucket."
            )

    def _too_long(self, size: str) -> PromptError:
        limits = "max_model_len and the largest bucket" if self._bucketed else "max_model_len"
        return PromptError(
            f"The prompt has {size}, but it and the answer must fit in max_model_len="
            f"{self._max_model_len} tokens. Shorten it, or raise {limits} if the model allows."
        )
