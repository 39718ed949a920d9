"""A chat template as text in and text out: what it renders, how it ends a turn, and how to keep what it would lose."""

import itertools
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any

import jinja2

from common.data.calls import with_encoded_arguments, with_ids
from common.data.pieces import REASONING, TAG, left_out, split_reasoning
from common.data.turns import REASONING_FIELDS, Message, Unusable
from common.messages import shorten

PINNED_DATE = datetime(2025, 1, 1)  # for templates that print today's date, which would change the ids every day
_DATE_FIELDS = [f"%{field}" for field in (*"aAbBdDeFHIjmMpSTuwyYzZ", "-d", "-m")]
_PINNED_CLOCK = (  # a macro that hides the function of the same name
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{field}', '{PINNED_DATE.strftime(field)}')" for field in _DATE_FIELDS)
    + " }}{% endmacro %}"
)
_HERE = "\ue000here\ue000"
_MARK = "qxmarkzj"
_ASKED, _ANSWERED = {"role": "user", "content": _HERE}, {"role": "assistant", "content": _HERE}
_USUAL_ROLES = {"developer": "system", "ipython": "tool"}
_EARLIER_REASONING = "reasoning in earlier turns, which the chat template leaves out"

Tools = list[Any] | None


class Template:
    """With `as_is`, a conversation is never anything but what `apply_chat_template` gives."""

    def __init__(self, tokenizer: Any, text: str, arguments: dict[str, Any], as_is: bool) -> None:
        self._tokenizer, self._text, self._arguments, self._as_is = tokenizer, text, arguments, as_is
        self._usual_roles = {
            role: usual for role, usual in _USUAL_ROLES.items() if not re.search(f"[\"']{role}[\"']", text)
        }
        self._encodes_arguments = False
        self._proven: set[tuple[object, ...]] = set()
        if self._has_one_place_for_instructions():
            self._usual_roles["developer"] = "system"
        self._before, self._generation_prompt = self._around([_ASKED], 2, opening=True)
        self.around_an_exchange = self._around([_ASKED, _ANSWERED], 3)
        _, self._seam, self.closing = self.around_an_exchange
        self._encodes_arguments = not self._shows_a_call()  # DeepSeek's take them as JSON text
        self.writes_calls = self._shows_a_call()

    def render(self, turns: list[Message], tools: Tools = None, opening: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                self._in_its_terms(turns),
                tools=tools,
                chat_template=_PINNED_CLOCK * ("strftime_now" in self._text) + self._text,
                add_generation_prompt=opening,
                tokenize=False,
                **self._arguments,
            )
        except jinja2.TemplateSyntaxError:
            raise
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise Unusable(f"refused by the chat template ({shorten(str(error), 120)})") from None

    def _in_its_terms(self, turns: list[Message]) -> list[Message]:
        """A developer's turn is the system's, or part of it, and `ipython` is a tool, unless the template has them."""
        merges = "developer" in self._usual_roles and any(turn["role"] == "developer" for turn in turns)
        found: list[Message] = []
        for turn in with_ids(turns):
            turn = turn | {"role": self._usual_roles.get(turn["role"], turn["role"])}
            if merges and found and found[-1]["role"] == turn["role"] == "system":
                turn["content"] = f"{found.pop()['content']}\n\n{turn['content']}"
            if "tool_calls" in turn and self._encodes_arguments:
                turn["tool_calls"] = list(map(with_encoded_arguments, turn["tool_calls"]))
            found.append(turn)
        return found

    def _has_one_place_for_instructions(self) -> bool:
        """gpt-oss's takes a system's turn or a developer's for the same, and leaves out a second."""
        system, developer = ({"role": role, "content": _MARK} for role in ("system", "developer"))
        try:
            is_same = self.render([system, _ASKED]) == self.render([developer, _ASKED])
            return is_same and self.render([system, developer, _ASKED]).count(_MARK) == 1
        except Unusable:
            return False

    def _shows_a_call(self) -> bool:
        call = {"type": "function", "function": {"name": _MARK, "arguments": {"a": "b"}}}
        try:
            return _MARK in self.render([_ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}])
        except Unusable:
            return False

    def texts(
        self, prompt: list[Message], responses: list[list[Message]], tools: Tools, notes: list[str], shown: int = 0
    ) -> tuple[str, list[str]]:
        """The prompt's text, and the whole conversation's with each response. All of the row's text is in them.

        The template may rewrite the first `shown` turns, which an earlier rendering has had whole.
        """
        if templated := self._already_templated(prompt, responses):
            notes.append(
                "text that is templated already, used as it is" + ", without the tools beside it" * bool(tools)
            )
            return templated
        if re.match(r"\s*<[|｜]", prompt[0]["content"]):
            notes.append("text that seems to be templated for another model")
        if not responses:
            notes += self._judge(left_out(prompt, self._text, partial(self._opening, tools=tools)), len(prompt))
        opening = self.render(prompt, tools, opening=True) if responses else self._opening(prompt, tools)
        texts = [self._conversation(prompt, response, tools, notes, shown) for response in responses]
        if tools and self.render(prompt, tools, opening=True) == self.render(prompt, opening=True):
            notes.append("tool definitions that the template ignores")
        if not all(text.startswith(opening) for text in texts):
            # The template writes the prompt differently once a response follows. Find where that one starts.
            candidates = (opening, self.render([*prompt, _ANSWERED], tools).partition(_HERE)[0])
            opening = max((commonprefix([candidate, *texts]) for candidate in candidates), key=len)
            notes.append("the finished chat does not start with the generation prompt")
        return opening, texts

    def reply(
        self, prompt: list[Message], turn: Message, tools: Tools, notes: list[str], shown: int
    ) -> tuple[str, str]:
        """The generation prompt exactly as a sampler gets it, and what a model would write after that to say `turn`."""
        opening = self.render(prompt, tools, opening=True)
        text = self._conversation(prompt, [turn], tools, notes, shown)
        if text.startswith(opening):
            return opening, text[len(opening) :]
        # The generation prompt opens or closes the reasoning, and the finished turn does otherwise.
        starts = [self.render([*prompt, _ANSWERED], tools).partition(_HERE)[0], opening]
        shared = max((commonprefix([start, text]) for start in starts), key=len)
        reply = text[len(re.sub(r"(\s*</?think>)*\s*(<[^<>]*)?$", "", shared[-64:])) + len(shared[:-64]) :].lstrip()
        if opening.rstrip().endswith("<think>"):
            reply = reply.removeprefix("<think>").lstrip()
            return opening, reply if "</think>" in reply else f"</think>{reply}"
        if split_reasoning(turn)[0]:
            raise Unusable(f"left out by the chat template ({REASONING})")
        return opening, re.sub(r"^(<think>)?\s*</think>\s*", "", reply)

    def only_seen(self, prompt: list[Message], response: list[Message], tools: Tools, text: str) -> list[range]:
        """Where `text`, the whole conversation, has what the model would not write itself: each run of other turns.

        That is what a rendering gains with those turns and the next generation prompt. It is measured from a mark in
        the assistant's turn before, because templates rewrite what is earlier than that.
        """
        turns, spans = prompt + response, []
        others = itertools.groupby(range(len(prompt), len(turns)), lambda index: turns[index]["role"] != "assistant")
        position = len(commonprefix([self.render(prompt, tools), text]))
        for run in (list(run) for is_other, run in others if is_other):
            *earlier, last = turns[: run[0]]
            if calls := last.get("tool_calls"):
                function = calls[-1]["function"] | {"name": calls[-1]["function"]["name"] + _MARK}
                last = last | {"tool_calls": [*calls[:-1], calls[-1] | {"function": function}]}
            else:
                last = last | {"content": last["content"] + _MARK}
            with_others = [*earlier, last, *turns[run[0] : run[-1] + 1]]
            before, after, opened = (
                self.render(some, tools, opening).partition(_MARK)[2].replace(_MARK, "")
                for some, opening in (([*earlier, last], False), (with_others, False), (with_others, True))
            )
            own, surely = len(commonprefix([before, opened])), len(commonprefix([after, opened]))
            if surely <= own or (start := text.find(opened[own:surely], position)) < 0:
                raise Unusable("a tool's output that cannot be told from the response around it")
            position = start + len(commonprefix([opened[own:], text[start:]]))
            spans.append(range(start, position))
        return spans

    def before_next(self, role: str) -> str:
        """What stands between an assistant's text and that of a following turn."""
        return self._around([_ASKED, _ANSWERED, {"role": role, "content": _HERE}], 4)[2]

    def _around(self, turns: list[Message], count: int, opening: bool = False) -> list[str]:
        try:
            parts = self.render(turns, opening=opening).split(_HERE)
        except Unusable:
            parts = []  # it may need a system turn or tools: the rows decide
        return parts if len(parts) == count else [""] * count

    def _opening(self, prompt: list[Message], tools: Tools) -> str:
        """A final assistant turn is a prefill, and stays open."""
        *earlier, last = prompt
        if last["role"] != "assistant" or "tool_calls" in last:
            return self.render(prompt, tools, opening=True)
        if "<think>" in last["content"] and self._gap is not None:
            return self._continued(earlier, last["content"], tools)
        return self.render([*earlier, last | {"content": last["content"] + _HERE}], tools).partition(_HERE)[0]

    def _conversation(
        self, prompt: list[Message], response: list[Message], tools: Tools, notes: list[str], shown: int
    ) -> str:
        end = self.closing.strip()
        if end and (said := response[-1]["content"].rstrip()).endswith(end) and said != end and TAG.match(end):
            response = [*response[:-1], response[-1] | {"content": said.removesuffix(end)}]
            notes.append("a response that has its end of turn already, used once")
        if (bare := self._without_header(response[0]["content"])) != response[0]["content"]:
            response = [response[0] | {"content": bare}, *response[1:]]
            notes.append("a response that has its header already, used once")
        turns, first_problem = prompt + response, None
        # Once plain turns of these roles have come through, a search for their text is proof enough, and much quicker.
        is_plain = all(len(turn) == 2 and turn["content"].strip() and not TAG.search(turn["content"]) for turn in turns)
        shape = bool(tools), shown, len(prompt), *(turn["role"] for turn in turns)
        if is_plain and shape in self._proven:
            text = self.render(turns, tools)
            if all(turn["content"].strip() in text for turn in turns[shown:]):
                return text
        for way, note in self._ways(len(prompt), response, tools):
            try:
                found = self._judge(
                    [lost for lost in left_out(turns, self._text, way) if lost[0] >= shown], len(prompt)
                )
                text = way(turns)
            except Unusable as problem:
                first_problem = first_problem or problem
            else:
                notes += [*found, note] if note else found
                self._proven |= {shape} if is_plain and not note else set()
                return text
        assert first_problem
        raise first_problem

    def _ways(
        self, start: int, response: list[Message], tools: Tools
    ) -> Iterator[tuple[Callable[[list[Message]], str], str]]:
        """Ways to render a conversation whose response begins at turn `start`, the template's own first."""

        def in_field(name: str, turns: list[Message]) -> str:
            parts = [split_reasoning(turn) if turn["role"] == "assistant" else ("", turn) for turn in turns[start:]]
            return self.render(turns[:start] + [turn | {name: why} if why else turn for why, turn in parts], tools)

        def spliced(turns: list[Message]) -> str:
            why, turn = split_reasoning(turns[-1])
            text = turns[-1]["content"]
            if turns[-1].keys() & set(REASONING_FIELDS) and why:
                text = f"<think>\n{why}\n</think>\n\n{turn['content']}"
            rest = self.render([*turns[:-1], turn | {"content": _HERE}], tools).partition(_HERE)
            return self._continued(turns[:-1], text, tools) + rest[2] if rest[1] else ""

        yield partial(self.render, tools=tools), ""
        if self._as_is:
            return
        for name in (name for name in REASONING_FIELDS if name in self._text):
            yield partial(in_field, name), f'reasoning moved to the field "{name}", where the chat template reads it'
        if len(response) == 1 and self._gap is not None:
            yield spliced, "a response put straight after the generation prompt, as the chat template would lose text"

    @cached_property
    def _gap(self) -> str | None:
        """What comes between the generation prompt and a response that may reason, unless that is more than space."""
        asks, seam = (re.sub(r"\s*</?think>\s*", "", text) for text in (self._generation_prompt, self._seam))
        if not asks or asks.strip() != seam.strip() or "</think>" in self._generation_prompt:
            return None
        return seam[len(asks) :] if seam.startswith(asks) and "<think>" not in self._generation_prompt else ""

    def _continued(self, prompt: list[Message], text: str, tools: Tools) -> str:
        """The generation prompt and then `text`, as the model would write it."""
        opening = self.render(prompt, tools, opening=True)
        if opening.rstrip().endswith("<think>"):
            text = re.sub(r"^\s*<think>\s*" if opening[-1].isspace() else r"^\s*<think>", "", text)
        return f"{opening}{self._gap}{text}"

    @staticmethod
    def _judge(lost: list[tuple[int, str]], start: int) -> list[str]:
        """Only the reasoning of the prompt's turns may go, because a model in use does not see it either."""
        for index, what in lost:
            if what != REASONING or index >= start:
                raise Unusable(f"left out by the chat template ({what})")
        return [_EARLIER_REASONING] if lost else []

    @cached_property
    def _marks(self) -> tuple[tuple[str, ...], str, str]:
        """What a rendered conversation may start with, what opens a user's turn, and what follows that turn's text."""
        bos, asks = self._tokenizer.bos_token, re.split("</?think>", self._generation_prompt)[0]
        if tags := [tag for tag in TAG.findall(self._before) if tag != bos]:
            return (
                tuple(tag for tag in (bos, *TAG.findall(self._text), *tags) if tag and "think" not in tag),
                tags[-1],
                asks,
            )
        before = self._before.removeprefix(bos or "").strip()  # markers in plain words
        return tuple(filter(None, (bos, before))), before.rpartition("\n")[2], asks

    def _without_header(self, text: str) -> str:
        """A response without the assistant's header, if it starts with that."""
        asks = self._marks[2]
        for header in (asks.strip(), asks.strip().removeprefix(self.closing.strip()).strip()):
            if TAG.search(header) and text.lstrip().startswith(header):
                return text.lstrip().removeprefix(header).removeprefix(asks[len(asks.rstrip()) :])
        return text

    def may_be_templated(self, text: str) -> bool:
        """For this model, or for another."""
        starts, opener, _ = self._marks
        return text.lstrip().startswith((*starts, opener or "<|", "<|", "<｜"))

    def _already_templated(self, prompt: list[Message], responses: list[list[Message]]) -> tuple[str, list[str]] | None:
        starts, opener, asks = self._marks
        text, bos, eos = prompt[-1]["content"], self._tokenizer.bos_token, self._tokenizer.eos_token
        if not opener or not text.lstrip().startswith((*starts, opener)) or opener not in text:
            return None
        if not TAG.match(opener) and asks.strip() not in text + "".join(turns[0]["content"] for turns in responses):
            return None
        if len(prompt) > 1 or any(len(turns) > 1 or turns[0].keys() - {"role", "content"} for turns in responses):
            raise Unusable("templated text among messages")
        answers = [self._without_header(turns[0]["content"].removeprefix(text)) for turns in responses]
        if (found := text.rfind(asks.strip())) < 0 or found + len(asks.strip()) <= text.rfind(opener):  # no header yet
            text = text.rstrip().removesuffix(eos if eos and eos not in asks else "").rstrip()
            there = max(count for count in range(len(asks) + 1) if text.endswith(asks[:count]))
            text += (asks if answers else self._generation_prompt)[there:]
        if text.rstrip().endswith("<think>"):
            answers = [re.sub(r"^\s*<think>\s*", "", answer) for answer in answers]
        text = bos + text if bos and self._before.startswith(bos) and not text.startswith(bos) else text
        ends = tuple(filter(None, (self.closing.strip(), eos)))
        return text, [text + answer + self.closing * (not answer.rstrip().endswith(ends)) for answer in answers]
