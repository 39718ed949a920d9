"""Recognises text that has been through the chat template already, so that it is not templated twice."""

import re
from typing import Any

from common.data.chat.lost_text import TAG
from common.data.formats.turns import Message, Unusable


class Pretemplated:
    """`template` is the Jinja source. The last three arguments are what it writes around the text of turns."""

    def __init__(
        self, tokenizer: Any, template: str, before_question: str, generation_prompt: str, closing: str
    ) -> None:
        self._tokenizer = tokenizer
        self._before_question = before_question
        self._generation_prompt = generation_prompt
        self._closing = closing
        self._after_question = re.split("</?think>", generation_prompt)[0]
        """The end of a user's turn and the assistant's header, without any tag for reasoning."""
        self._starts, self._user_marker = _find_markers(template, before_question, tokenizer.bos_token)
        """What a rendered conversation may start with, and the marker that opens a user's turn."""

    def may_be_templated(self, text: str) -> bool:
        """Whether `text` starts like a rendered conversation, of this model or of another."""
        # An empty marker would match every text, so "<|" stands in for it.
        return text.lstrip().startswith((*self._starts, self._user_marker or "<|", "<|", "<｜"))

    def without_header(self, response: str) -> str:
        """The response without the assistant's header, if it starts with that."""
        with_end_of_turn = self._after_question.strip()  # the header, after the end of the user's turn
        header_alone = with_end_of_turn.removeprefix(self._closing.strip()).strip()
        trailing_space = self._after_question[len(self._after_question.rstrip()) :]
        for header in (with_end_of_turn, header_alone):
            if TAG.search(header) and response.lstrip().startswith(header):
                return response.lstrip().removeprefix(header).removeprefix(trailing_space)
        return response

    def texts(self, prompt: list[Message], responses: list[list[Message]]) -> tuple[str, list[str]] | None:
        """The prompt's text, and the whole conversation's with each response. None if the prompt is not templated.

        Whatever the row lacks is added: BOS, the assistant's header and the end of the turn.
        """
        text = prompt[-1]["content"]
        if not self._is_templated(text, responses):
            return None
        if len(prompt) > 1 or any(len(turns) > 1 or turns[0].keys() - {"role", "content"} for turns in responses):
            raise Unusable("templated text among messages")
        # A response may repeat the prompt's text before its own.
        answers = [self.without_header(turns[0]["content"].removeprefix(text)) for turns in responses]
        text = self._with_header(text, self._after_question if answers else self._generation_prompt)
        if text.rstrip().endswith("<think>"):
            answers = [re.sub(r"^\s*<think>\s*", "", answer) for answer in answers]
        text = self._with_bos(text)
        return text, [text + self._with_closing(answer) for answer in answers]

    def _is_templated(self, text: str, responses: list[list[Message]]) -> bool:
        marker = self._user_marker
        if not marker or not text.lstrip().startswith((*self._starts, marker)) or marker not in text:
            return False
        if TAG.match(marker):
            return True
        # A marker in plain words can occur by chance, so the assistant's header must be there too.
        return self._after_question.strip() in text + "".join(turns[0]["content"] for turns in responses)

    def _with_header(self, text: str, header: str) -> str:
        """Appends what `text` lacks of `header`, unless an assistant's header follows its last user turn already.

        `header` is `_after_question`, or the whole generation prompt, which starts with `_after_question`.
        """
        frame = self._after_question
        frame_start = text.rfind(frame.strip())
        frame_end = frame_start + len(frame.strip())
        if frame_start >= 0 and frame_end > text.rfind(self._user_marker):  # a header follows the last user turn
            return text
        text = text.rstrip()
        eos = self._tokenizer.eos_token
        if eos and eos not in frame:
            text = text.removesuffix(eos).rstrip()
        # `text` may end with the first part of the frame.
        characters_present = max(length for length in range(len(frame) + 1) if text.endswith(frame[:length]))
        return text + header[characters_present:]

    def _with_bos(self, text: str) -> str:
        bos = self._tokenizer.bos_token
        if bos and self._before_question.startswith(bos) and not text.startswith(bos):
            return bos + text
        return text

    def _with_closing(self, answer: str) -> str:
        ends = tuple(end for end in (self._closing.strip(), self._tokenizer.eos_token) if end)
        return answer if answer.rstrip().endswith(ends) else answer + self._closing


def _find_markers(template: str, before_question: str, bos: str | None) -> tuple[tuple[str, ...], str]:
    """What a rendered conversation may start with, and the marker that opens a user's turn."""
    tags = [tag for tag in TAG.findall(before_question) if tag != bos]
    if tags:
        candidates = (bos, *TAG.findall(template), *tags)
        return tuple(tag for tag in candidates if tag and "think" not in tag), tags[-1]
    words = before_question.removeprefix(bos or "").strip()  # the markers are plain words, such as "User:"
    last_line = words.rpartition("\n")[2]
    return tuple(start for start in (bos, words) if start), last_line
