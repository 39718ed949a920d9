"""Renders a row so that none of its text is lost, or else drops the row with the reason.

Templates leave text out silently, reasoning above all. Where one would, other ways to render the row are tried.
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any

from common.data.chat.lost_text import REASONING, TAG, Piece, is_plain_turn, left_out, split_reasoning
from common.data.chat.template import PLACEHOLDER, PLACEHOLDER_ANSWER, Template, Tools
from common.data.formats.turns import REASONING_FIELDS, Message, Unusable

_Render = Callable[[list[Message]], str]
_TRAILING_THINK_TAGS = re.compile(r"(\s*</?think>)*\s*(<[^<>]*)?$")  # with any unfinished tag after them
_TAIL_CHARACTERS = 64  # how much of the end of a text is searched for `_TRAILING_THINK_TAGS`


class LosslessRenderer:
    """Renders with the template, and where that loses text, with the fallbacks of `_ways_to_render`.

    With `as_is`, no fallback is tried: a conversation is exactly what `apply_chat_template` gives.

    Methods append to `notes` what the report should count. The template may drop text from the first `encoded_turns`
    turns, which were encoded before. `opening` is a prompt's text, up to where the model starts to write.
    """

    def __init__(self, template: Template, as_is: bool) -> None:
        self._template = template
        self._as_is = as_is
        self._verified_shapes: set[tuple[object, ...]] = set()

    def texts(
        self, prompt: list[Message], responses: list[list[Message]], tools: Tools, notes: list[str], encoded_turns: int
    ) -> tuple[str, list[str]]:
        """The prompt's text, and the whole conversation's with each response."""
        if templated := self._template.pretemplated.texts(prompt, responses):
            note = "text that is templated already, used as it is"
            notes.append(f"{note}, without the tools beside it" if tools else note)
            return templated
        if re.match(r"\s*<[|｜]", prompt[0]["content"]):  # starts like <|im_start|>, or like DeepSeek's tags
            raise Unusable("templated for another model")

        if responses:  # `_conversation` checks these for lost text
            opening = self._template.render(prompt, tools, add_generation_prompt=True)
        else:
            lost = left_out(prompt, self._template.text, partial(self._render_prompt, tools=tools))
            notes += _accept_or_refuse(lost, len(prompt))
            opening = self._render_prompt(prompt, tools)
        texts = [self._conversation(prompt, response, tools, notes, encoded_turns) for response in responses]
        if tools:
            self._refuse_ignored_tools(prompt, tools, opening)
        if not all(text.startswith(opening) for text in texts):
            # The template writes the prompt differently once a response follows, so find where the response starts.
            opening = _longest_shared_prefix([opening, self._before_answer(prompt, tools)], texts)
            notes.append("the finished chat does not start with the generation prompt")
        return opening, texts

    def reply(
        self, prompt: list[Message], turn: Message, tools: Tools, notes: list[str], encoded_turns: int
    ) -> tuple[str, str]:
        """The generation prompt exactly as a sampler gets it, and what a model would write after that to say `turn`.

        The template may drop text from the first `encoded_turns` turns, which were encoded before.
        """
        opening = self._template.render(prompt, tools, add_generation_prompt=True)
        text = self._conversation(prompt, [turn], tools, notes, encoded_turns)
        if text.startswith(opening):
            return opening, text[len(opening) :]

        # The generation prompt and the finished turn differ in their think tags. So the reply is cut from `text` before
        # those tags, and then made to fit the generation prompt, which opens the reasoning or else rules it out.
        shared = _longest_shared_prefix([self._before_answer(prompt, tools), opening], [text])
        before_reasoning = shared[:-_TAIL_CHARACTERS] + _TRAILING_THINK_TAGS.sub("", shared[-_TAIL_CHARACTERS:])
        reply = text[len(before_reasoning) :].lstrip()
        if opening.rstrip().endswith("<think>"):
            reply = reply.removeprefix("<think>").lstrip()
            return opening, reply if "</think>" in reply else f"</think>{reply}"
        # The generation prompt opens no reasoning. So the turn must have none, and its empty think tags are removed.
        reasoning, _ = split_reasoning(turn)
        if reasoning:
            raise Unusable(f"left out by the chat template ({REASONING})")
        return opening, re.sub(r"^(<think>)?\s*</think>\s*", "", reply)

    def _refuse_ignored_tools(self, prompt: list[Message], tools: list[Any], opening: str) -> None:
        """Refuses the row if the tools change nothing in the rendering, unless the prompt names them all anyway."""
        if self._template.render(prompt, tools, add_generation_prompt=True) != self._template.render(
            prompt, add_generation_prompt=True
        ):
            return
        names = [str(tool.get("function", tool).get("name")) for tool in tools]
        if not all(name in opening for name in names):  # a system turn may list them
            raise Unusable("tools ignored by the chat template")

    def _before_answer(self, prompt: list[Message], tools: Tools) -> str:
        """The text of a finished conversation, up to the text of its answer."""
        return self._template.render([*prompt, PLACEHOLDER_ANSWER], tools).partition(PLACEHOLDER)[0]

    def _render_prompt(self, prompt: list[Message], tools: Tools) -> str:
        """The text that a sampler continues. A final assistant turn is a prefill, and stays open."""
        *earlier, last = prompt
        if last["role"] != "assistant" or "tool_calls" in last:
            return self._template.render(prompt, tools, add_generation_prompt=True)
        if "<think>" in last["content"] and self._splice_gap is not None:
            return self._after_generation_prompt(earlier, last["content"], tools)
        with_placeholder = last | {"content": last["content"] + PLACEHOLDER}
        return self._template.render([*earlier, with_placeholder], tools).partition(PLACEHOLDER)[0]

    def _conversation(
        self, prompt: list[Message], response: list[Message], tools: Tools, notes: list[str], encoded_turns: int
    ) -> str:
        """The whole conversation's text, by the first of `_ways_to_render` that loses none of it.

        Text that is lost from the first `encoded_turns` turns does not count, because those turns were encoded before.
        """
        response = self._without_framing(response, notes)
        turns = prompt + response

        # `left_out` is slow. Once it has passed plain turns of the same shape, a search for their text is proof enough.
        is_plain = all(map(is_plain_turn, turns))
        shape = bool(tools), encoded_turns, len(prompt), *(turn["role"] for turn in turns)
        if is_plain and shape in self._verified_shapes:
            text = self._template.render(turns, tools)
            if all(turn["content"].strip() in text for turn in turns[encoded_turns:]):
                return text

        problems = []
        for render, fallback_note in self._ways_to_render(len(prompt), response, tools):
            try:
                lost = [piece for piece in left_out(turns, self._template.text, render) if piece.turn >= encoded_turns]
                loss_notes = _accept_or_refuse(lost, len(prompt))
                text = render(turns)
            except Unusable as problem:
                problems.append(problem)
                continue
            notes += loss_notes
            if fallback_note:
                notes.append(fallback_note)
            elif is_plain:
                self._verified_shapes.add(shape)
            return text
        raise problems[0]  # the first way tried is the template itself, before any fallback

    def _without_framing(self, response: list[Message], notes: list[str]) -> list[Message]:
        """The response without an end of turn or a header in its text, which the template would write a second time."""
        end_of_turn = self._template.closing.strip()
        last_text = response[-1]["content"].rstrip()
        if end_of_turn and last_text.endswith(end_of_turn) and last_text != end_of_turn and TAG.match(end_of_turn):
            response = [*response[:-1], response[-1] | {"content": last_text.removesuffix(end_of_turn)}]
            notes.append("a response that has its end of turn already, used once")
        first_text = self._template.pretemplated.without_header(response[0]["content"])
        if first_text != response[0]["content"]:
            response = [response[0] | {"content": first_text}, *response[1:]]
            notes.append("a response that has its header already, used once")
        return response

    def _ways_to_render(self, start: int, response: list[Message], tools: Tools) -> Iterator[tuple[_Render, str]]:
        """Yields the template itself, and then each fallback with its note. The response begins at turn `start`."""
        yield partial(self._template.render, tools=tools), ""
        if self._as_is:
            return
        for field in REASONING_FIELDS:
            if field in self._template.text:
                note = f'reasoning moved to the field "{field}", where the chat template reads it'
                yield partial(self._render_with_reasoning_in, field, start=start, tools=tools), note
        if len(response) == 1 and self._splice_gap is not None:
            note = "a response put straight after the generation prompt, as the chat template would lose text"
            yield partial(self._render_spliced, tools=tools), note

    def _render_with_reasoning_in(self, field: str, turns: list[Message], start: int, tools: Tools) -> str:
        """Renders with the reasoning of every assistant turn from `start` on moved to `field`."""
        moved = turns[:start]
        for turn in turns[start:]:
            if turn["role"] == "assistant":
                reasoning, turn = split_reasoning(turn)
                if reasoning:
                    turn = turn | {field: reasoning}
            moved.append(turn)
        return self._template.render(moved, tools)

    def _render_spliced(self, turns: list[Message], tools: Tools) -> str:
        """Puts the last turn's text between the generation prompt and what the template writes after that text."""
        *earlier, last = turns
        reasoning, without_reasoning = split_reasoning(last)
        text = last["content"]
        if reasoning and not last.keys().isdisjoint(REASONING_FIELDS):  # reasoning in a field is written inline
            text = f"<think>\n{reasoning}\n</think>\n\n{without_reasoning['content']}"
        rendered = self._template.render([*earlier, without_reasoning | {"content": PLACEHOLDER}], tools)
        _, placeholder, ending = rendered.partition(PLACEHOLDER)
        if not placeholder:
            return ""
        return self._after_generation_prompt(earlier, text, tools) + ending

    def _after_generation_prompt(self, prompt: list[Message], text: str, tools: Tools) -> str:
        """The generation prompt and then `text`, as the model would write it."""
        opening = self._template.render(prompt, tools, add_generation_prompt=True)
        if opening.rstrip().endswith("<think>"):  # the tag, and any white space after it, is not written twice
            text = re.sub(r"^\s*<think>\s*" if opening[-1].isspace() else r"^\s*<think>", "", text)
        return f"{opening}{self._splice_gap}{text}"

    @cached_property
    def _splice_gap(self) -> str | None:
        """The white space to put between the generation prompt and a response that is spliced in after it.

        None means that a response cannot be spliced in: the generation prompt is empty, closes the reasoning, or
        differs from what precedes a finished answer by more than think tags and outer white space.
        """
        generation_prompt = self._template.generation_prompt
        when_sampling = _without_think_tags(generation_prompt)
        when_finished = _without_think_tags(self._template.before_answer)
        if not when_sampling or when_sampling.strip() != when_finished.strip() or "</think>" in generation_prompt:
            return None
        if when_finished.startswith(when_sampling) and "<think>" not in generation_prompt:
            return when_finished.removeprefix(when_sampling)
        return ""


def _accept_or_refuse(lost: list[Piece], prompt_turns: int) -> list[str]:
    """Returns the notes on lost text, or raises `Unusable` if the row cannot do without that text.

    Only reasoning in the prompt (the first `prompt_turns` turns) may be lost: a model in use does not see it either.
    """
    for piece in lost:
        if piece.kind != REASONING or piece.turn >= prompt_turns:
            raise Unusable(f"left out by the chat template ({piece.kind})")
    return ["reasoning in earlier turns, which the chat template leaves out"] if lost else []


def _longest_shared_prefix(candidates: list[str], texts: list[str]) -> str:
    """The longest prefix that one of the `candidates` has in common with all `texts`."""
    return max((commonprefix([candidate, *texts]) for candidate in candidates), key=len)


def _without_think_tags(text: str) -> str:
    return re.sub(r"\s*</?think>\s*", "", text)
