"""Renders a Jinja chat template, and learns from made-up conversations how it frames a turn."""

import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any

import jinja2

from common.data.chat import image_parts
from common.data.chat.callformat import PROBE, PROBE_TOOLS, conversation_ending_with
from common.data.chat.pretemplated import Pretemplated
from common.data.formats.calls import with_encoded_arguments, with_ids
from common.data.formats.images import digests_in
from common.data.formats.turns import Message, Unusable
from common.data.images.tokens import ImageTokens
from common.messages import shorten

PINNED_DATE = datetime(2025, 1, 1)  # for templates that print today's date, which would change the ids every day
_DATE_FIELDS = [f"%{field}" for field in (*"aAbBdDeFHIjmMpSTuwyYzZ", "-d", "-m")]
_PINNED_CLOCK = (  # a macro that hides the function of the same name
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{field}', '{PINNED_DATE.strftime(field)}')" for field in _DATE_FIELDS)
    + " }}{% endmacro %}"
)
_USUAL_ROLES = {"developer": "system", "ipython": "tool"}

PLACEHOLDER = "\ue000here\ue000"
"""Stands for a turn's text, so that splitting a rendering at it leaves what the template wrote around the text."""
PLACEHOLDER_ANSWER = {"role": "assistant", "content": PLACEHOLDER}
_PLACEHOLDER_QUESTION = {"role": "user", "content": PLACEHOLDER}

Tools = list[Any] | None


class Template:
    """A chat template with its arguments. A frame is the text that it writes before, between or after turns' texts."""

    def __init__(self, tokenizer: Any, text: str, arguments: dict[str, Any], images: ImageTokens) -> None:
        self.text = text
        self._tokenizer = tokenizer
        self._arguments = arguments
        self._images = images
        self._takes_only_parts = False
        self._source = _PINNED_CLOCK + text if "strftime_now" in text else text

        # `render` reads `_takes_only_parts`, `_replaced_roles` and `_encodes_arguments`, so all start as guesses, which
        # trial renderings then correct. A role is replaced by its usual name if the template's source never quotes it.
        self._replaced_roles = {
            role: usual for role, usual in _USUAL_ROLES.items() if not re.search(f"[\"']{role}[\"']", text)
        }
        self._encodes_arguments = False
        self._takes_only_parts = self._shows_only_parts()
        if self._has_one_place_for_instructions():
            self._replaced_roles["developer"] = "system"

        self._before_question, self.generation_prompt = self._frames(
            [_PLACEHOLDER_QUESTION], add_generation_prompt=True
        )
        self.exchange_frames = self._frames([_PLACEHOLDER_QUESTION, PLACEHOLDER_ANSWER])
        """The frames before a question, between the question and its answer, and after the answer."""
        _, self.before_answer, self.closing = self.exchange_frames

        self._encodes_arguments = not self._shows_a_call()  # DeepSeek's templates take arguments as JSON text
        self.writes_calls = self._shows_a_call()  # asked again, now that the form of arguments is settled

    def render(self, turns: list[Message], tools: Tools = None, add_generation_prompt: bool = False) -> str:
        """The conversation's text, with each image's marker where the template has put its placeholder."""
        turns = self._adapted(turns)
        if not digests_in(turns):
            return self._apply(turns, tools, add_generation_prompt)
        placeholder = self._images.placeholder
        if any(turn["role"] == "tool" and digests_in([turn]) for turn in turns) and not self._shows_images_of_tools:
            turns = image_parts.with_tool_images_in_user_turns(turns)
        text = self._apply(image_parts.with_image_parts(turns, placeholder), tools, add_generation_prompt)
        return image_parts.with_markers(text, placeholder, digests_in(turns))

    def _apply(self, turns: list[Message], tools: Tools = None, add_generation_prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(map(image_parts.with_text_part, turns)) if self._takes_only_parts else turns,
                tools=tools,
                chat_template=self._source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self._arguments,
            )
        except jinja2.TemplateSyntaxError:
            raise
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise Unusable(f"refused by the chat template ({shorten(str(error), 120)})") from None

    def _adapted(self, turns: list[Message]) -> list[Message]:
        """The turns with the roles and the form of arguments that this template knows.

        If the template lacks the role, `ipython` becomes `tool`, and `developer` becomes or joins the system turn.
        """
        replaces_developer = "developer" in self._replaced_roles
        merge_system_turns = replaces_developer and any(turn["role"] == "developer" for turn in turns)
        adapted: list[Message] = []
        for turn in with_ids(turns):
            turn = turn | {"role": self._replaced_roles.get(turn["role"], turn["role"])}
            if merge_system_turns and adapted and adapted[-1]["role"] == turn["role"] == "system":
                earlier = adapted.pop()
                turn["content"] = f"{earlier['content']}\n\n{turn['content']}"
            if "tool_calls" in turn and self._encodes_arguments:
                turn["tool_calls"] = [with_encoded_arguments(call) for call in turn["tool_calls"]]
            adapted.append(turn)
        return adapted

    def before_next(self, role: str) -> str:
        """The frame between an assistant's text and that of a following turn of `role`."""
        next_turn = {"role": role, "content": PLACEHOLDER}
        _, _, between, _ = self._frames([_PLACEHOLDER_QUESTION, PLACEHOLDER_ANSWER, next_turn])
        return between

    @cached_property
    def user_header(self) -> str:
        """What stands before a user's text, both in the first turn and in a later one."""
        first = self._before_question
        later = self.before_next("user") or first
        shared_suffix = commonprefix([first[::-1], later[::-1]])[::-1] or first
        without_half_a_tag = re.sub(r"^[^<>]*>", "", shared_suffix)  # the suffix may start inside a tag
        return without_half_a_tag.lstrip().rstrip(" ")

    @cached_property
    def pretemplated(self) -> Pretemplated:
        return Pretemplated(self._tokenizer, self.text, self._before_question, self.generation_prompt, self.closing)

    def _frames(self, turns: list[Message], add_generation_prompt: bool = False) -> list[str]:
        """The frames around placeholder turns: one more than there are turns. All are "" if they cannot be found."""
        try:
            frames = self.render(turns, add_generation_prompt=add_generation_prompt).split(PLACEHOLDER)
        except Unusable:
            frames = []  # the template may need a system turn or tools, which real rows can still have
        count = len(turns) + 1
        return frames if len(frames) == count else [""] * count

    def _shows_only_parts(self) -> bool:
        """Whether the template shows a turn's text if that is a typed part, but not if it is a string, as in LLaVA."""

        def shows(turn: Message) -> bool:
            with suppress(Unusable):
                return PROBE in self._apply([turn])
            return False

        question = {"role": "user", "content": PROBE}
        return not shows(question) and shows(image_parts.with_text_part(question))

    @cached_property
    def _shows_images_of_tools(self) -> bool:
        result = {"role": "tool", "name": PROBE, "content": [{"type": "image"}]}
        turns = self._adapted(conversation_ending_with([result]))
        with suppress(Unusable):
            return self._images.placeholder in self._apply(turns, PROBE_TOOLS)
        return False

    def _has_one_place_for_instructions(self) -> bool:
        """Whether system and developer turns render alike, and only one is kept where both occur, as in gpt-oss."""
        system = {"role": "system", "content": PROBE}
        developer = {"role": "developer", "content": PROBE}
        try:
            if self.render([system, _PLACEHOLDER_QUESTION]) != self.render([developer, _PLACEHOLDER_QUESTION]):
                return False
            return self.render([system, developer, _PLACEHOLDER_QUESTION]).count(PROBE) == 1
        except Unusable:
            return False

    def _shows_a_call(self) -> bool:
        """Whether the rendering of a made-up tool call has the tool's name, with or without a list of tools."""
        call = {"type": "function", "function": {"name": PROBE, "arguments": {"a": "b"}}}
        turns: list[Message] = [_PLACEHOLDER_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
        for tools in (None, PROBE_TOOLS):
            with suppress(Unusable):
                _, _, after_question = self.render(turns, tools).partition(PLACEHOLDER)
                if PROBE in after_question:
                    return True
        return False
