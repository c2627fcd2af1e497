"""Applies a chat template, and makes sure that it wrote the whole conversation."""

import functools
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from specjax.checkpoints.tokenizer import Tokenizer, with_date
from specjax.engine.inputs.chat import sandbox
from specjax.engine.inputs.chat.control_tokens import ControlTokens
from specjax.engine.inputs.chat.messages import (
    ROLE_ALIASES,
    Message,
    check_tools,
    is_assistant,
    read_messages,
    with_arguments_as_text,
    with_one_system_message,
)
from specjax.engine.inputs.options import Options
from specjax.utils.errors import OptionError, PromptError, show, summary

_TAG = f"tag{secrets.token_hex(8)}"
_TAGS = re.compile(rf"{_TAG}(\d+)x")


class ChatEncoder:
    """`render` gives the text of a chat, and `encode` gives the token ids of such a text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Makes the `ControlTokens` of a template, and keeps the last few.
        self._control_tokens = functools.lru_cache(4)(functools.partial(ControlTokens, tokenizer))

    def render(self, given: Sequence[Any], options: Options) -> str:
        """The chat's text. It may hold `ControlTokens`' marks, so only `encode` may tokenize it."""
        template = self._template(options)
        messages = read_messages(given, _own_roles(template))
        variables = _variables(options)
        if not options.parse_special_tokens:
            control = self._control_tokens(template)
            messages = [
                control.mark_answer(message) if is_assistant(message) else control.mark(message)
                for message in messages
            ]
            for name in variables.keys() & {"tools", "documents"}:
                variables[name] = control.mark(variables[name])

        trusted = template != options.chat_template
        renderer = _Renderer(self._tokenizer, with_date(template, options.template_date), trusted)
        errors = []
        for form in _forms(messages):
            try:
                return renderer.render_whole(form, variables)
            except sandbox.TemplateLimitError as error:
                raise PromptError(f"The chat_template was stopped: {error}.") from error
            except PromptError as error:
                errors.append(error)
        raise errors[0]

    def encode(self, text: str, options: Options) -> list[int]:
        return self._control_tokens(self._template(options)).encode(text)

    def _template(self, options: Options) -> str:
        if options.chat_template is None and not self._tokenizer.has_chat_template:
            raise PromptError(
                "This model has no chat template, so it is probably a base model. Give plain text "
                "(--raw on the command line), or pass a chat_template."
            )
        has_tools = bool(options.tools or options.chat_template_kwargs.get("tools"))
        return self._tokenizer.chat_template(options.chat_template, has_tools)


def check_template_syntax(template: str | None) -> None:
    """Refuses a broken template before a job or a server starts, since every chat would fail."""
    if template is None:
        return
    try:
        sandbox.render(template, [{"role": "user", "content": "Hi"}], {})
    except sandbox.TemplateSyntaxError as error:
        raise OptionError(f"chat_template is not valid Jinja ({summary(error)}).") from error
    except (ValueError, sandbox.TemplateLimitError):
        pass  # it may need other messages, or variables


def _own_roles(template: str) -> set[str]:
    """The role aliases that a template names, and so handles itself.

    "function" never counts, since every template with tools names it as a key.
    """
    aliases = ROLE_ALIASES.keys() - {"function"}
    return {role for role in aliases if f"'{role}'" in template or f'"{role}"' in template}


def _variables(options: Options) -> dict[str, Any]:
    """The variables for the template: `chat_template_kwargs`, and the tools."""
    variables = dict(options.chat_template_kwargs)
    if options.continue_final_message:
        variables["continue_final_message"] = True
    variables.setdefault("add_generation_prompt", not options.continues_message)
    if other_tools := variables.pop("tools", None):
        if options.tools:
            raise PromptError("Both tools and chat_template_kwargs have tools. Give them once.")
        variables["tools"] = list(check_tools("tools", other_tools))
    elif options.tools:
        variables["tools"] = list(options.tools)
    return variables


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """Equivalent forms of a conversation to try, starting with the one that most templates want."""
    forms = [messages]
    joined = with_one_system_message(messages)
    if joined is not messages:
        forms.append(joined)
    for form in forms:
        yield form
        if any("tool_calls" in message for message in form):
            yield with_arguments_as_text(form)


class _Renderer:
    """Renders a `trusted` template, the model's own, in this process, and others in the sandbox."""

    def __init__(self, tokenizer: Tokenizer, template: str, trusted: bool) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._trusted = trusted

    def render_whole(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Renders the chat, and raises if the template leaves out any part of it.

        To find that out, the chat is rendered a second time with a unique tag in each part.
        """
        text = self._render(messages, variables)
        tagger = _Tagger()
        tagged_messages = [tagger.message(each, number) for number, each in enumerate(messages)]
        if "tools" in variables:
            variables = variables | {"tools": list(map(tagger.tool, variables["tools"]))}
        if isinstance(variables.get("documents"), list | tuple):
            variables = variables | {
                "documents": list(map(tagger.document, variables["documents"]))
            }
        tagged_text = self._render(tagged_messages, variables)

        written = set(map(int, _TAGS.findall(tagged_text)))
        for number, part in enumerate(tagger.parts):
            if number not in written:
                raise PromptError(
                    f"The chat template leaves out {part}. Change the conversation, or pass "
                    "another chat_template."
                )
        # A key in single quotes means that the template printed the dictionary itself, not JSON.
        if re.search(rf"'{_TAG}\d+x': ", tagged_text):
            raise PromptError("The chat template prints a tool call's arguments as Python's.")
        return text

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        try:
            if self._trusted:
                return self._tokenizer.render_chat(self._template, messages, variables)
            variables = self._tokenizer.template_variables() | variables
            return sandbox.render(self._template, messages, variables)
        except sandbox.TemplateLimitError:
            raise
        except Exception as error:  # a template can raise anything
            raise PromptError(
                f"The chat template failed on these messages ({summary(error)}). "
                "Change the messages, or pass another chat_template."
            ) from error


class _Tagger:
    """Adds a numbered tag to each part of a conversation, and keeps the parts' names."""

    def __init__(self) -> None:
        self.parts: list[str] = []

    def _tag(self, part: str) -> str:
        self.parts.append(part)
        return f"{_TAG}{len(self.parts) - 1}x"

    def message(self, message: Message, number: int) -> Message:
        name = f"messages[{number}], whose role is {show(message['role'])}"
        tagged = dict(message)
        if message["content"].strip():
            # The tag goes last, since templates drop the reasoning that begins an earlier answer.
            part = f"the text beside the tool calls of {name}" if "tool_calls" in message else name
            tagged["content"] += self._tag(part)
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._call(call, name) for call in message["tool_calls"]]
        return tagged

    def _call(self, call: dict[str, Any], message_name: str) -> dict[str, Any]:
        tag = self._tag(f"a tool call of {message_name}")
        arguments = call["function"]["arguments"]
        arguments = arguments + tag if isinstance(arguments, str) else {**arguments, tag: "0"}
        return call | {"function": call["function"] | {"arguments": arguments}}

    def document(self, document: Any) -> Any:
        """Adds one tag to every string of the document, since a template may print only some."""
        if not isinstance(document, dict):
            return document  # transformers will refuse it
        tag = self._tag(f"the document {show(document)}")
        return {
            key: each + tag if isinstance(each, str) else each for key, each in document.items()
        }

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        name = tool["function"]["name"]
        tag = self._tag(f"the tool {show(name)}")
        return tool | {"function": {**tool["function"], "name": name + tag}}
