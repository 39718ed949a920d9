"""Writes a row as text where no chat template is in use."""

from typing import Any

from common.data.chat.lost_text import split_reasoning
from common.data.formats.turns import Malformed, Message, Text, all_turns, as_messages

_SPEAKERS = {"user": "Human", "assistant": "Assistant", "system": "System", "developer": "System"}


def raw_texts(prompt: Text, responses: list[Text], tools: list[Any] | None) -> tuple[str, list[str]]:
    """The prompt's text, and the whole conversation's with each response.

    Strings are joined as they are, and messages are written as a transcript like those of Anthropic's HH data.
    """
    turns = all_turns([prompt, *responses])
    if tools or any("tool_calls" in turn or turn["role"] not in _SPEAKERS for turn in turns):
        raise Malformed("the row uses tools, which raw text cannot show. Pass --chat-template FILE.")
    if isinstance(prompt, str) and all(isinstance(response, str) for response in responses):
        return prompt, [f"{prompt}{response}" for response in responses]

    history = _transcript(prompt, "user")
    if not responses and turns[-1]["role"] == "assistant":  # a prefill
        return history, []
    return f"{history}\n\nAssistant:", [history + _transcript(response, "assistant") for response in responses]


def _transcript(text: Text, role: str) -> str:
    return "".join(f"\n\n{_SPEAKERS[turn['role']]}: {_with_inline_reasoning(turn)}" for turn in as_messages(text, role))


def _with_inline_reasoning(turn: Message) -> str:
    """A turn's content, after any reasoning that the turn has in a field."""
    # The content is blanked, so that reasoning which is inline already is not written twice.
    reasoning, _ = split_reasoning(turn | {"content": ""})
    return f"<think>\n{reasoning}\n</think>\n\n{turn['content']}" if reasoning else turn["content"]
