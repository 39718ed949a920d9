"""Turns a prompt and its responses into token ids, through the model's chat template or as raw text."""

import json
import re
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from common.data.shapes import Malformed, Message, Text, Unusable, as_messages
from common.files import digest, read_json
from common.hub import EXPORT_NOTE, ModelSource
from common.messages import Stop, require, shorten

PINNED_DATE = datetime(2025, 1, 1)  # for templates that print today's date, which would change the ids every day
_DATE_FIELDS = [f"%{field}" for field in (*"aAbBdDeFHIjmMpSTuwyYzZ", "-d", "-m")]
_PINNED_CLOCK = (  # a macro that hides the function of the same name
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{field}', '{PINNED_DATE.strftime(field)}')" for field in _DATE_FIELDS)
    + " }}{% endmacro %}"
)
_SENTINEL = "\ue000response\ue000"
_SPEAKERS = {"user": "Human", "assistant": "Assistant", "system": "System", "developer": "System"}


class Encoded(NamedTuple):
    prompt: list[int]
    responses: list[list[int]]
    notes: list[str]


class Chat:
    """`template` is "auto" (the tokenizer's, or raw text without one), "none" (raw text) or a Jinja file.

    `arguments` is a JSON object for the template, such as {"enable_thinking": false}.
    """

    def __init__(self, source: ModelSource, template: str = "auto", arguments: str = "{}") -> None:
        self.source, self.tokenizer = source, source.tokenizer
        self.arguments = _parse_arguments(arguments)
        self.template = _find_template(source, template)
        control = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, control)) or r"(?!)")
        self._by_name = {"auto": "the model's chat template"}.get(template, f"the chat template {template}")
        if self.template is None:
            require(not self.arguments, "--template-args is set, but no chat template is in use. Leave it out.")
            require(self.tokenizer.eos_token, f"{source.name} has no EOS token to end raw text. Pass --chat-template.")
            marked, bare = self.tokenizer("a")["input_ids"], self._ids(["a"])[0]
            self._leading = marked[: marked.index(bare[0])]  # BOS, if this tokenizer adds one
            return
        try:
            self._render([{"role": "user", "content": "a"}], None, opening=True)
        except jinja2.TemplateSyntaxError as error:
            raise Stop(f"{self._by_name} line {error.lineno}: {error.message}. Correct the template.") from None
        except Unusable:
            pass  # it may need a system turn or tools: the rows decide
        for name in self.arguments:
            require(name in self.template, f"--template-args sets {name!r}, which {self._by_name} never reads.")

    @classmethod
    def as_trained(cls, source: ModelSource) -> "Chat":
        """The rendering that an exported model was trained with."""
        note = read_json(source.folder / EXPORT_NOTE) if (source.folder / EXPORT_NOTE).is_file() else {}
        return cls(source, "none" if note.get("raw_text") else "auto", json.dumps(note.get("template_args", {})))

    @cached_property
    def fingerprint(self) -> str:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str().encode() if backend else self.tokenizer.get_vocab()
        return digest(rules, self.tokenizer.special_tokens_map, self.template, self.arguments)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every token that ends a turn: the tokenizer's, the configs', and the one that the template closes with."""
        path = self.source.folder / "generation_config.json"
        named = [self.tokenizer.eos_token_id, read_json(path).get("eos_token_id") if path.is_file() else None]
        named += [getattr(config, "eos_token_id", None) for config in (self.source.config, self.source.text_config)]
        closing = self._ids([self._closing])[0]
        named.append([token for token in closing if token in self.tokenizer.added_tokens_decoder][:1])
        return frozenset(token for ids in named if ids is not None for token in ([ids] if type(ids) is int else ids))

    @cached_property
    def final_ids(self) -> frozenset[int]:
        """Tokens that a finished conversation can end with."""
        return self.stop_ids | frozenset(self._ids([self._closing])[0])

    def encode(self, prompt: Text, responses: list[Text], tools: list[Any] | None = None) -> Encoded:
        """Ids for the prompt and for each response, such that prompt + response is the tokenised conversation.

        Whole conversations are tokenised and then cut where they stop agreeing with the prompt. So when tokens merge
        across the seam, the merged token belongs to the response and no character is lost.
        """
        contents = [turn["content"] for text in (prompt, *responses) for turn in as_messages(text, "user")]
        notes = ["text holds the model's control tokens"] if any(map(self._control.search, contents)) else []
        if self.template is None:
            opening, texts = _raw_texts(prompt, responses, tools)
        else:
            turns = as_messages(prompt, "user")
            opening = self._render(turns, tools, opening=True)
            texts = [self._render(turns + as_messages(response, "assistant"), tools) for response in responses]
            if tools and opening == self._render(turns, None, opening=True):
                notes.append("tool definitions that the template ignores")
            if not all(text.startswith(opening) for text in texts):
                # The template writes the prompt differently once a response follows. Find where that one starts.
                probe = self._render([*turns, {"role": "assistant", "content": _SENTINEL}], tools)
                candidates = (opening, probe.partition(_SENTINEL)[0])
                opening = max((commonprefix([candidate, *texts]) for candidate in candidates), key=len)
                notes.append("the finished chat does not start with the generation prompt")

        prompt_ids, *whole = self._ids([opening, *texts])
        if self.template is None:
            prompt_ids, whole = self._with_bos(prompt_ids), [self._with_eos(self._with_bos(ids)) for ids in whole]
        shared = len(commonprefix([prompt_ids, *whole]))
        if not shared and prompt_ids and self.template is None:  # a one-token prompt merged into its response
            apart = self._ids([text[len(opening) :] for text in texts])
            return Encoded(prompt_ids, [self._with_eos(ids) for ids in apart], notes)
        if not shared or any(len(ids) == shared for ids in whole):
            raise Unusable("empty")
        return Encoded(prompt_ids[:shared], [ids[shared:] for ids in whole], notes)

    def decode(self, ids: list[int], special: bool = False) -> str:
        """Text for `ids`. Control tokens are left out unless `special`."""
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    @cached_property
    def _closing(self) -> str:
        """What follows the text of the last assistant turn."""
        if self.template is None:
            return ""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _SENTINEL}]
        try:
            return self._render(turns, None).partition(_SENTINEL)[2]
        except Unusable:
            return ""

    def _render(self, turns: list[Message], tools: list[Any] | None, opening: bool = False) -> str:
        assert self.template is not None
        try:
            return self.tokenizer.apply_chat_template(
                turns,
                tools=tools,
                chat_template=_PINNED_CLOCK * ("strftime_now" in self.template) + self.template,
                add_generation_prompt=opening,
                tokenize=False,
                **self.arguments,
            )
        except jinja2.TemplateSyntaxError:
            raise
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise Unusable(f"refused by the chat template ({shorten(str(error), 120)})") from None

    def _ids(self, texts: list[str]) -> list[list[int]]:
        for text in texts:
            if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
                raise Malformed(f"the text holds half of a surrogate pair ({ascii(half[0])}). Remove that character.")
        # Templates print their own BOS.
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._leading)] == self._leading else self._leading + ids

    def _with_eos(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [self.tokenizer.eos_token_id] else [*ids, self.tokenizer.eos_token_id]


def _raw_texts(prompt: Text, responses: list[Text], tools: list[Any] | None) -> tuple[str, list[str]]:
    """Without a template, strings are joined as they are, and messages are written as an HH transcript."""
    turns = [turn for text in (prompt, *responses) for turn in as_messages(text, "user")]
    if tools or any("tool_calls" in turn or turn["role"] not in _SPEAKERS for turn in turns):
        raise Malformed("the row uses tools, which raw text cannot show. Pass --chat-template FILE.")
    if isinstance(prompt, str) and all(isinstance(response, str) for response in responses):
        return prompt, [f"{prompt}{response}" for response in responses]

    def transcript(text: Text, role: str) -> str:
        return "".join(f"\n\n{_SPEAKERS[turn['role']]}: {turn['content']}" for turn in as_messages(text, role))

    history = transcript(prompt, "user")
    return f"{history}\n\nAssistant:", [history + transcript(response, "assistant") for response in responses]


def _find_template(source: ModelSource, template: str) -> str | None:
    if template.lower() == "none":
        return None
    if template == "auto":
        own = source.tokenizer.chat_template
        if not own and (source.folder / "chat_template.json").is_file():  # where multimodal processors keep it
            return read_json(source.folder / "chat_template.json")["chat_template"]
        return (own.get("default") if isinstance(own, dict) else own) or None
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Stop(f"--chat-template {template}: {error}. Pass auto, none, or a Jinja file in UTF-8.") from None


def _parse_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise Stop(f"--template-args {text} is not a JSON object. Write, say, '{{\"enable_thinking\": false}}'.")
    return arguments
