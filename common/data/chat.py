"""Turns a prompt and its responses into token ids, through the model's chat template or as raw text."""

import json
import re
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from common.data.groups import Response, from_calls, shared_length
from common.data.pieces import REASONING_FIELDS, split_reasoning
from common.data.shapes import is_empty
from common.data.template import Template
from common.data.turns import Malformed, Message, Text, Unusable, as_messages
from common.files import digest, read_json
from common.hub import ModelSource
from common.messages import Stop, require, warn

_SPEAKERS = {"user": "Human", "assistant": "Assistant", "system": "System", "developer": "System"}
_NO_TEXT_OF_ITS_OWN = {"role", "content", "id", "tool_call_id", "type", *REASONING_FIELDS}
_AROUND_REASONING = re.compile("think|thought|reason|channel|message", re.IGNORECASE)


class Encoded(NamedTuple):
    prompt: list[int]
    responses: list[list[int]]
    notes: list[str]


class Chat:
    """`template` is "auto" (the tokenizer's, or raw text without one), "none" (raw text) or a Jinja file.

    `arguments` is a JSON object for the template, such as {"enable_thinking": false}. `scoring` is for a reward model,
    whose users will call the template themselves: nothing is then added to what that renders.
    """

    def __init__(
        self, source: ModelSource, template: str = "auto", arguments: str = "{}", scoring: bool = False
    ) -> None:
        self.source, self.tokenizer, self.scoring = source, source.tokenizer, scoring
        self.arguments = _parse_arguments(arguments)
        self.template = _find_template(source, template)
        self.added_end = ""
        """The token that ends a response, where the template closes no turn."""
        self.call_end = ""
        """Likewise, for a response that calls a tool."""
        control = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, control)) or r"(?!)")
        by_name = {"auto": "the model's chat template"}.get(template, f"the chat template {template}")
        if self.template is None:
            require(not self.arguments, "--template-args is set, but no chat template is in use. Leave it out.")
            require(self.tokenizer.eos_token, f"{source.name} has no EOS token to end raw text. Pass --chat-template.")
            self._closing = ""
            return
        try:
            self._jinja = Template(self.tokenizer, self.template, self.arguments, as_is=scoring)
        except jinja2.TemplateSyntaxError as error:
            raise Stop(f"{by_name} line {error.lineno}: {error.message}. Correct the template.") from None
        for name in self.arguments:
            require(name in self.template, f"--template-args sets {name!r}, which {by_name} never reads.")
        self._closing = self._jinja.closing
        if scoring or not any(self._jinja.around_an_exchange):
            return
        if not self._closing.strip():  # as in GLM, whose models stop by opening the next turn
            self.added_end = self._first_token(self._jinja.before_next("user")) or self.tokenizer.eos_token or ""
            self.call_end = self._first_token(self._jinja.before_next("tool")) or self.added_end
            self._closing += self.added_end
        if not self._first_token(self._closing):
            warn(
                f"Turns of {by_name} end with {self._closing!r}, which is no token of {source.name}, so "
                "the model will not stop there. Add it to the tokenizer, or end turns with {{ eos_token }}."
            )

    @classmethod
    def as_trained(cls, source: ModelSource, scoring: bool = True) -> "Chat":
        """The rendering that an exported model was trained with."""
        template = "none" if source.note.get("raw_text") else "auto"
        return cls(source, template, json.dumps(source.note.get("template_args", {})), scoring)

    @cached_property
    def fingerprint(self) -> str:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str().encode() if backend else self.tokenizer.get_vocab()
        return digest(rules, self.tokenizer.special_tokens_map, self.template, self.arguments, self.scoring)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every token that ends a turn: the tokenizer's, the configs', and the one that the template closes with."""
        path = self.source.file("generation_config.json")
        named = [self.tokenizer.eos_token_id, read_json(path).get("eos_token_id") if path.is_file() else None]
        named += [getattr(config, "eos_token_id", None) for config in (self.source.config, self.source.text_config)]
        named += self._ids([self._first_token(self._closing), self.call_end])
        return frozenset(token for ids in named if ids is not None for token in ([ids] if type(ids) is int else ids))

    @cached_property
    def final_ids(self) -> frozenset[int]:
        """Tokens that a finished conversation can end with."""
        return self.stop_ids | frozenset(self._ids([self._closing])[0])

    def encode(self, prompt: Text, responses: list[Text], tools: list[Any] | None = None, shown: int = 0) -> Encoded:
        """Ids for the prompt and for each response, such that prompt + response is the tokenised conversation.

        Whole conversations are tokenised and then cut where they stop agreeing with the prompt. So when tokens merge
        across the seam, the merged token belongs to the response and no character is lost.
        """
        everything = [turn for text in (prompt, *responses) for turn in as_messages(text, "user")]
        contents = [turn["content"] for turn in everything]
        notes = ["text holds the model's control tokens"] if any(map(self._control.search, contents)) else []
        fields = {name for turn in everything for name, value in turn.items() if value and isinstance(value, str)}
        for name in sorted(fields - _NO_TEXT_OF_ITS_OWN):
            if not re.search(rf"""[.'"]{re.escape(name)}\b""", self.template or ""):
                notes.append(f'the field "{name}" of a message, which is not used')
        if self.template is None:
            opening, texts = _raw_texts(prompt, responses, tools)
        else:
            answers = [as_messages(response, "assistant") for response in responses]
            opening, texts = self._jinja.texts(as_messages(prompt, "user"), answers, tools, notes, shown)
            if self.added_end:
                ends = [self.call_end if "tool_calls" in turns[-1] else self.added_end for turns in answers]
                texts = [text.removesuffix(end) + end for text, end in zip(texts, ends, strict=True)]

        prompt_ids, *whole = self._ids([opening, *texts])
        if self.template is None:
            prompt_ids, whole = self._with_bos(prompt_ids), [self._with_eos(self._with_bos(ids)) for ids in whole]
        shared = len(commonprefix([prompt_ids, *whole]))
        if not shared and prompt_ids and self.template is None:  # a one-token prompt merged into its response
            apart = self._ids([text[len(opening) :] for text in texts])
            return Encoded(prompt_ids, [self._with_eos(ids) for ids in apart], notes)
        if not shared or any(len(ids) == shared for ids in whole):
            raise Unusable("empty")
        for index, response in enumerate(responses):
            if any(turn["role"] != "assistant" for turn in as_messages(response, "assistant")) and self.template:
                turns = as_messages(prompt, "user"), as_messages(response, "assistant")
                whole[index] = self._masked(
                    whole[index], texts[index], self._jinja.only_seen(*turns, tools, texts[index])
                )
                notes.append("a tool's output inside a response, which is seen and not trained")
        return Encoded(prompt_ids[:shared], [ids[shared:] for ids in whole], list(dict.fromkeys(notes)))

    def encode_turns(self, prompt: Text, response: Text, tools: list[Any] | None, only_response: bool) -> Encoded:
        """Trains each assistant turn after the turns before it, as they are rendered when it is the last."""
        earlier, later = _with_parallel_calls(as_messages(prompt, "user")), as_messages(response, "assistant")
        prefill: list[int] = []
        if only_response and earlier[-1]["role"] == later[0]["role"] == "assistant":
            prefill = self.encode(earlier, [], tools).prompt
            later = [later[0] | {"content": earlier.pop()["content"] + later[0]["content"]}, *later[1:]]
        turns, shown = _with_parallel_calls(earlier + later), 0
        calls: list[tuple[list[int], list[int]]] = []
        notes: list[str] = []
        for index in range(len(earlier) * only_response, len(turns)):
            if (turn := turns[index])["role"] != "assistant":
                continue
            if why := _why_untrained(turn, turns[:index]):
                notes.append(f"an assistant turn {why}, which is not trained")
                continue
            notes += ["an assistant turn whose weight counts as 1"] * (turn.get("weight", 1) != 1)
            as_given = len(turns) == 2 and not prefill  # raw text joins strings, and writes messages as a transcript
            given: tuple[Text, list[Text]] = (prompt, [response]) if as_given else (turns[:index], [[turn]])
            context, (written,), more = self.encode(*given, tools, shown)
            start = min(len(written) - 1, max(0, shared_length(prefill, context + written) - len(context)))
            calls.append((context + written[:start], written[start:]))
            notes, shown = notes + more, index + 1
        if not calls:
            raise Unusable("no assistant turn")
        notes += ["turns after the last trained one, left out"] * (shown < len(turns))
        return Encoded(*from_calls(calls), list(dict.fromkeys(notes)))

    def encode_text(self, text: str) -> Encoded:
        """Plain text between BOS and EOS, with no template. All but the first token is trained."""
        ids = self._with_bos(self._ids([text])[0])
        ended = self._closing.strip() and text.rstrip().endswith(self._closing.strip())
        ids = ids if ended or not self.tokenizer.eos_token else self._with_eos(ids)
        if len(ids) < 2:
            raise Unusable("empty")
        return Encoded(ids[:1], [ids[1:]], [])

    def _masked(self, ids: list[int], text: str, spans: list[range]) -> Response:
        trained = [True] * len(ids)
        for span in spans:
            own = len(self.call_end) if self.added_end and text.startswith(self.call_end, span.start) else 0
            start, stop = (
                shared_length(part, ids) for part in self._ids([text[: span.start + own], text[: span.stop]])
            )
            trained[start:stop] = [False] * (stop - start)
        return Response(ids, trained)

    def whole(self, prompt: Text, response: Text) -> list[int]:
        """The ids of a finished conversation, whatever the template leaves out of it."""
        if self.template is not None:
            return self._ids([self._jinja.render(as_messages(prompt, "user") + as_messages(response, "assistant"))])[0]
        opening, (ids,), _ = self.encode(prompt, [response])
        return opening + ids

    def render(self, turns: list[Message], tools: list[Any] | None, opening: bool = False) -> str:
        return self._jinja.render(turns, tools, opening)

    def ids(self, text: str) -> list[int]:
        return self._ids([text])[0]

    def decode(self, ids: list[int], special: bool = False) -> str:
        """Text for `ids`. Unless `special`, the tokens that frame turns are left out. Tags such as <think> stay."""
        shown = ids if special else [token for token in ids if token not in self._framing]
        return self.tokenizer.decode(shown, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @cached_property
    def _framing(self) -> set[int]:
        around = [*self._jinja.around_an_exchange, self._jinja.before_next("user")] if self.template else []
        frame = {token for ids in self._ids(["", *around]) for token in ids} | self.stop_ids
        frame |= {getattr(self.tokenizer, f"{name}_token_id") for name in ("bos", "pad", "unk", "sep", "cls", "mask")}
        return {
            index
            for index, token in self.tokenizer.added_tokens_decoder.items()
            if token.special and index in frame and not _AROUND_REASONING.search(token.content)
        } | {index for index in self.stop_ids if self._control.fullmatch(self.decode([index], special=True))}

    def _first_token(self, text: str) -> str:
        """The first token of `text` that was added to the vocabulary, as markers are."""
        added = self.tokenizer.added_tokens_decoder
        found = (added[token].content for token in self._ids([text])[0] if token in added)
        return next((token for token in found if token.strip()), "")

    def _ids(self, texts: list[str]) -> list[list[int]]:
        for text in texts:
            if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
                raise Malformed(f"the text holds half of a surrogate pair ({ascii(half[0])}). Remove that character.")
        # Templates print their own BOS.
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    @cached_property
    def _leading(self) -> list[int]:
        """BOS, if this tokenizer adds one."""
        marked, bare = self.tokenizer("a")["input_ids"], self._ids(["a"])[0]
        return marked[: marked.index(bare[0])]

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._leading)] == self._leading else self._leading + ids

    def _with_eos(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [self.tokenizer.eos_token_id] else [*ids, self.tokenizer.eos_token_id]


def _with_parallel_calls(turns: list[Message]) -> list[Message]:
    """ShareGPT writes each call of one turn as a turn of its own."""
    joined: list[Message] = []
    for turn in turns:
        if joined and joined[-1]["role"] == "assistant" and "tool_calls" in turn and not turn["content"]:
            turn = (before := joined.pop()) | {"tool_calls": [*before.get("tool_calls", ()), *turn["tool_calls"]]}
        joined.append(turn)
    return joined


def _why_untrained(turn: Message, before: list[Message]) -> str:
    if any(turn.get(name) == 0 for name in ("weight", "loss", "train", "training")):
        return "that is marked so"
    if all(other["role"] == "system" for other in before):
        return "that opens the chat"
    return "that is blank" * is_empty([turn])


def _raw_texts(prompt: Text, responses: list[Text], tools: list[Any] | None) -> tuple[str, list[str]]:
    """Without a template, strings are joined as they are, and messages are written as an HH transcript."""
    turns = [turn for text in (prompt, *responses) for turn in as_messages(text, "user")]
    if tools or any("tool_calls" in turn or turn["role"] not in _SPEAKERS for turn in turns):
        raise Malformed("the row uses tools, which raw text cannot show. Pass --chat-template FILE.")
    if isinstance(prompt, str) and all(isinstance(response, str) for response in responses):
        return prompt, [f"{prompt}{response}" for response in responses]

    def transcript(text: Text, role: str) -> str:
        return "".join(f"\n\n{_SPEAKERS[turn['role']]}: {said(turn)}" for turn in as_messages(text, role))

    def said(turn: Message) -> str:
        why, _ = split_reasoning(turn | {"content": ""})
        return f"<think>\n{why}\n</think>\n\n" * bool(why) + turn["content"]

    history = transcript(prompt, "user")
    if not responses and turns[-1]["role"] == "assistant":  # a prefill
        return history, []
    return f"{history}\n\nAssistant:", [history + transcript(response, "assistant") for response in responses]


def _find_template(source: ModelSource, template: str) -> str | None:
    if template.lower() == "none":
        return None
    if template == "auto":
        own = source.tokenizer.chat_template
        if not own and source.file("chat_template.json").is_file():  # where multimodal processors keep it
            return read_json(source.file("chat_template.json"))["chat_template"]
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
