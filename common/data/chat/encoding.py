"""Renders and tokenises one prompt with its responses, and finds the token at which the responses start."""

from os.path import commonprefix
from typing import TYPE_CHECKING, NamedTuple

from common.data.chat.loss_masks import ALL_MASKED, mask_marked_text, mask_turns
from common.data.chat.raw_text import raw_texts
from common.data.chat.template import Tools
from common.data.formats.calls import TOOL_ROLES
from common.data.formats.flags import MARKS
from common.data.formats.masks import is_masked
from common.data.formats.turns import REASONING_FIELDS, Message, Text, Unusable, all_turns, as_messages, is_empty

if TYPE_CHECKING:
    from common.data.chat.chat import Chat

_NEVER_REPORTED_FIELDS = {"role", "content", "id", "tool_call_id", "type", "status", *REASONING_FIELDS, *MARKS}


class Encoded(NamedTuple):
    prompt: list[int]
    responses: list[list[int]]
    notes: list[str]


def encode_responses(chat: "Chat", prompt: Text, responses: list[Text], tools: Tools, encoded_turns: int) -> Encoded:
    """Tokenises each whole conversation, and cuts all at the first token where any differs from the prompt's ids.

    So when tokens merge across the boundary, the merged token belongs to the response and no character is lost.
    `encoded_turns` is the number of leading turns that were encoded before, from which the template may drop text.
    """
    prompt_turns = as_messages(prompt, "user")
    answers = [as_messages(response, "assistant") for response in responses]
    notes = notes_on_turns(chat, all_turns([prompt_turns, *answers]))
    if chat.template is None:
        prompt_text, texts = raw_texts(prompt, responses, tools)
    else:
        prompt_text, texts = chat.lossless.texts(prompt_turns, answers, tools, notes, encoded_turns)
        if chat.added_end:
            texts = [_with_added_end(chat, text, turns[-1]) for text, turns in zip(texts, answers, strict=True)]

    prompt_ids, *sequences = chat.batch_ids([prompt_text, *texts])
    if chat.template is None:
        prompt_ids = chat.with_bos(prompt_ids)
        sequences = [chat.with_eos(chat.with_bos(ids)) for ids in sequences]
    prompt_length = len(commonprefix([prompt_ids, *sequences]))
    if not prompt_length and prompt_ids and chat.template is None:
        # A one-token prompt merged into its response, so the two are tokenised apart.
        response_ids = chat.batch_ids([text[len(prompt_text) :] for text in texts])
        return Encoded(prompt_ids, [chat.with_eos(ids) for ids in response_ids], notes)
    if not prompt_length or any(len(ids) == prompt_length for ids in sequences):
        raise Unusable("empty")

    for index, turns in enumerate(answers):
        if all(is_masked(turn) for turn in turns if turn["role"] == "assistant") and not is_empty(turns):
            raise Unusable(ALL_MASKED)
        if any(turn["role"] != "assistant" or is_masked(turn) for turn in turns):
            sequences[index] = mask_turns(chat, sequences[index], texts[index], prompt_turns, turns, tools, notes)
    response_ids = [ids[prompt_length:] for ids in sequences]
    for index, turns in enumerate(answers):
        for turn in turns:
            response_ids[index] = mask_marked_text(chat, response_ids[index], turn)
    return Encoded(prompt_ids[:prompt_length], response_ids, list(dict.fromkeys(notes)))


def encode_as_sampled(
    chat: "Chat", prompt: list[Message], turn: Message, tools: Tools, notes: list[str], encoded_turns: int
) -> tuple[list[int], list[int]]:
    """The ids of a sampler's prompt, and of `turn` as it would be sampled. No token spans the two.

    `encoded_turns` is the number of leading turns that were encoded before, from which the template may drop text.
    """
    notes += notes_on_turns(chat, [*prompt, turn])
    prompt_text, reply = chat.lossless.reply(prompt, turn, tools, notes, encoded_turns)
    reply = _with_added_end(chat, reply, turn)
    prompt_ids, sequence = chat.batch_ids([prompt_text, prompt_text + reply])
    splits_cleanly = sequence[: len(prompt_ids)] == prompt_ids
    reply_ids = sequence[len(prompt_ids) :] if splits_cleanly else chat.ids(reply)
    return prompt_ids, mask_marked_text(chat, reply_ids, turn)


def notes_on_turns(chat: "Chat", turns: list[Message]) -> list[str]:
    """The report's notes on control tokens in the text, and on text fields that the template never reads."""
    notes = []
    if any(chat.has_control_token(turn["content"]) for turn in turns):
        notes.append("text holds the model's control tokens")
    text_fields = set()
    for turn in turns:
        for name, value in turn.items():
            is_tool_name = name == "name" and turn["role"] in TOOL_ROLES
            if value and isinstance(value, str) and not is_tool_name:
                text_fields.add(name)
    for name in sorted(text_fields - _NEVER_REPORTED_FIELDS):
        if not chat.reads_field(name):
            notes.append(f'the field "{name}" of a message, which is not used')
    return notes


def _with_added_end(chat: "Chat", text: str, last_turn: Message) -> str:
    """Ends `text` with the stop token that we add, once. Where `chat` adds none, the text comes back unchanged."""
    end = chat.call_end if "tool_calls" in last_turn else chat.added_end
    return text.removesuffix(end) + end
