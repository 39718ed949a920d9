"""Turns a prompt and its responses into token ids, through the model's chat template or as raw text."""

import copy
import json
import re
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from common.data.appending import Appending
from common.data.callformat import CallFormat, answered
from common.data.calls import TOOL_ROLES, results_after, with_ids
from common.data.groups import Response, from_calls, shared_length
from common.data.masks import MARKS, is_marked_for_training, is_masked
from common.data.pieces import split_reasoning
from common.data.segments import Memo, Segments
from common.data.template import Template
from common.data.turns import REASONING_FIELDS, Malformed, Message, Text, Unusable, as_messages, is_empty
from common.files import digest, read_json
from common.hub import ModelSource
from common.messages import Stop, require, warn

_SPEAKERS = {"user": "Human", "assistant": "Assistant", "system": "System", "developer": "System"}
_NO_TEXT_OF_ITS_OWN = {"role", "content", "id", "tool_call_id", "type", "status", *REASONING_FIELDS, *MARKS}
_MARKED = "that is marked so, in whole or in part"
_AROUND_REASONING = re.compile("think|thought|reason|channel|message", re.IGNORECASE)


class Encoded(NamedTuple):
    prompt: list[int]
    responses: list[list[int]]
    notes: list[str]


class Chat:
    """`template` is "auto" (the tokenizer's, or raw text without one), "none" (raw text) or a Jinja file.

    `arguments` is a JSON object for the template, such as {"enable_thinking": false}. A model that plaintune exported
    is rendered as it was trained, wherever these two do not say otherwise, unless they are `complete`. `scoring` is for
    a reward model, whose users will call the template themselves: nothing is then added to what that renders.
    """

    def __init__(
        self,
        source: ModelSource,
        template: str = "auto",
        arguments: str = "{}",
        scoring: bool = False,
        complete: bool = False,
    ) -> None:
        self.source, self.tokenizer, self.scoring = source, source.tokenizer, scoring
        trained = {} if complete else source.note
        self.template = None if template == "auto" and trained.get("raw_text") else _find_template(source, template)
        inherited = {k: v for k, v in trained.get("template_args", {}).items() if k in (self.template or "")}
        self.arguments = inherited | _parse_arguments(arguments)
        self._variants: dict[str, Chat] = {}
        self._segments: Segments | None = None  # once a conversation is remembered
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

    def with_arguments(self, more: dict[str, Any]) -> "Chat":
        """The same, with these arguments for the template too."""
        if not more or self.template is None:
            return self
        if (key := digest(more)) not in self._variants:
            other = copy.copy(self)
            other._segments = self._made_segments()
            vars(other).pop("_appending", None)
            other.arguments = self.arguments | more
            other._jinja = Template(self.tokenizer, self.template, other.arguments, as_is=self.scoring)
            self._variants[key] = other
        return self._variants[key]

    def remembering(self, memo: Memo) -> AbstractContextManager[None]:
        """Inside, text that `memo` has from the conversation's earlier turns is not tokenised or decoded again."""
        return self._made_segments().remembering(memo)

    def _made_segments(self) -> Segments:
        if not self._segments:
            added = {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items()}
            self._segments = Segments(self._tokenised, self._decoded, self._framing & added.keys(), added)
        return self._segments

    @cached_property
    def _appending(self) -> Appending | None:
        return Appending(self._jinja, self._made_segments()) if self.template and not self.added_end else None

    @cached_property
    def user_header(self) -> str:
        """What opens a user's turn, but for a last space, which belongs to the next token. Raw text has none."""
        between = self._jinja.before_next("user") if self.template else ""
        return between.removeprefix(self._jinja.closing).lstrip().rstrip(" ") if between else ""

    @property
    def writes_calls(self) -> bool:
        return self.template is not None and self._jinja.writes_calls

    @cached_property
    def call_format(self) -> CallFormat | None:
        """None if grpo.py could not use tools with this template."""
        with suppress(Unusable):
            return CallFormat(self)
        return None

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
        notes = self._notes([turn for text in (prompt, *responses) for turn in as_messages(text, "user")])
        if self.template is None:
            opening, texts = _raw_texts(prompt, responses, tools)
        else:
            answers = [as_messages(response, "assistant") for response in responses]
            opening, texts = self._jinja.texts(as_messages(prompt, "user"), answers, tools, notes, shown)
            if self.added_end:
                texts = [self._ended(text, turns[-1]) for text, turns in zip(texts, answers, strict=True)]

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
            turns = as_messages(prompt, "user"), as_messages(response, "assistant")
            if all(is_masked(turn) for turn in turns[1] if turn["role"] == "assistant") and not is_empty(response):
                raise Unusable("a response that is marked as not to be trained")
            if any(turn["role"] != "assistant" or is_masked(turn) for turn in turns[1]):
                whole[index] = self._masked(whole[index], texts[index], *turns, tools, notes)
        return Encoded(prompt_ids[:shared], [ids[shared:] for ids in whole], list(dict.fromkeys(notes)))

    def encode_turns(self, prompt: Text, response: Text, tools: list[Any] | None, only_response: bool) -> Encoded:
        """Trains each assistant turn after the context that the model would have when it writes that turn.

        That is the turns before it, as they are rendered when it is the last. But from a tool call to the answer that
        ends the exchange, the context only grows, as in grpo.py: by what the model wrote, and then by the results.
        """
        turns = as_messages(prompt, "user") + as_messages(response, "assistant")
        if len(turns) <= 3:
            return self._turn_by_turn(prompt, response, tools, only_response)
        is_simple = not (only_response or tools or self._notes(turns))
        if is_simple and self._appending and (group := self._appending.encode(turns)):
            return Encoded(group.prompt, group.responses, [])
        with self.remembering({}):
            return self._turn_by_turn(prompt, response, tools, only_response)

    def _turn_by_turn(self, prompt: Text, response: Text, tools: list[Any] | None, only_response: bool) -> Encoded:
        earlier, later = list(as_messages(prompt, "user")), as_messages(response, "assistant")
        prefill: list[int] = []
        if only_response and earlier[-1]["role"] == later[0]["role"] == "assistant":
            prefill = self.encode(earlier, [], tools).prompt
            later = [later[0] | {"content": earlier.pop()["content"] + later[0]["content"]}, *later[1:]]
        turns, shown = with_ids(earlier + later), 0
        calls: list[tuple[list[int], list[int]]] = []
        notes: list[str] = []
        exchange: list[int] = []  # all that the model has seen and written, up to the end of its last call
        results: list[Message] = []
        for index in range(len(earlier) * only_response, len(turns)):
            if (turn := turns[index])["role"] != "assistant":
                continue
            why, own_results = _why_untrained(turn, turns[:index]), _results_answered(turns, index)
            if why:
                notes.append(f"an assistant turn {why}, which is not trained")
            if why and not (own_results and self.call_format and is_masked(turn)):
                exchange, results = [], []
                continue
            if self.call_format and exchange:
                _, written = self._reply(answered(results), turn, tools, notes, 0)
                context = exchange + self.ids(self.call_format.result_text(results, tools))
            elif self.call_format and (own_results or turns[index - 1]["role"] in TOOL_ROLES):
                context, written = self._reply(turns[:index], turn, tools, notes, shown)
            else:
                as_given = (
                    len(turns) == 2 and not prefill
                )  # raw text joins strings, and writes a transcript of messages
                given: tuple[Text, list[Text]] = (prompt, [response]) if as_given else (turns[:index], [[turn]])
                context, (written,), more = self.encode(*given, tools, shown)
                notes += more
            exchange, results, shown = [], own_results, index + 1
            if results and self.call_format and self.call_format.end_id in written:
                exchange = context + written[: len(written) - written[::-1].index(self.call_format.end_id)]
            if not why:
                start = min(len(written) - 1, max(0, shared_length(prefill, context + written) - len(context)))
                calls.append((context + written[:start], written[start:]))
        if not calls:
            raise Unusable("no assistant turn")
        notes += ["turns after the last trained one, left out"] * (shown < len(turns))
        if any(turn["role"] != "assistant" and is_marked_for_training(turn) for turn in turns):
            notes.append("a mark to train a turn that is not the assistant's, which is only seen")
        group = from_calls(calls)
        return Encoded(group.prompt, group.responses, list(dict.fromkeys(notes)))

    def encode_text(self, text: str) -> Encoded:
        """Plain text between BOS and EOS, with no template. All but the first token is trained."""
        ids = self._with_bos(self._ids([text])[0])
        ended = self._closing.strip() and text.rstrip().endswith(self._closing.strip())
        ids = ids if ended or not self.tokenizer.eos_token else self._with_eos(ids)
        if len(ids) < 2:
            raise Unusable("empty")
        return Encoded(ids[:1], [ids[1:]], [])

    def _reply(
        self, prompt: list[Message], turn: Message, tools: list[Any] | None, notes: list[str], shown: int
    ) -> list[list[int]]:
        """The ids of a sampler's prompt, and of `turn` as it would be sampled. No token spans the two."""
        notes += self._notes([*prompt, turn])
        opening, reply = self._jinja.reply(prompt, turn, tools, notes, shown)
        context, whole = self._ids([opening, opening + (reply := self._ended(reply, turn))])
        return [context, whole[len(context) :] if whole[: len(context)] == context else self.ids(reply)]

    def _ended(self, text: str, last: Message) -> str:
        end = self.call_end if "tool_calls" in last else self.added_end
        return text.removesuffix(end) + end

    def _notes(self, turns: list[Message]) -> list[str]:
        has_control = any(self._control.search(turn["content"]) for turn in turns)
        notes = ["text holds the model's control tokens"] if has_control else []
        fields = {
            name
            for turn in turns
            for name, value in turn.items()
            if value and isinstance(value, str) and not (name == "name" and turn["role"] in TOOL_ROLES)
        }
        for name in sorted(fields - _NO_TEXT_OF_ITS_OWN):
            if not self.reads_field(name):
                notes.append(f'the field "{name}" of a message, which is not used')
        return notes

    @property
    def arguments_in_use(self) -> dict[str, Any]:
        """Those that the template names. They shape the text that is trained, so runs and exports store them."""
        return {name: value for name, value in self.arguments.items() if name in (self.template or "")}

    def reads_field(self, name: str) -> bool:
        return bool(re.search(rf"""[.'"]{re.escape(name)}\b""", self.template or ""))

    def _masked(
        self,
        ids: list[int],
        text: str,
        prompt: list[Message],
        response: list[Message],
        tools: list[Any] | None,
        notes: list[str],
    ) -> list[int]:
        """A whole conversation's ids, in which marked turns and those that are not the assistant's are only seen."""
        runs = [list(run) for _, run in groupby(response, lambda turn: turn["role"] == "assistant")]
        others = [run for run in runs if run[0]["role"] != "assistant"]
        if others and self.template is None:
            return ids
        spans = self._jinja.only_seen(prompt, response, tools, text) if others else []
        notes += ["a tool's output inside a response, which is seen and not trained"] * bool(spans)
        cuts = [0]
        for span in spans:
            own = len(self.call_end) if self.added_end and text.startswith(self.call_end, span.start) else 0
            cuts += [shared_length(part, ids) for part in self._ids([text[: span.start + own], text[: span.stop]])]
        answers = [run for run in runs if run[0]["role"] == "assistant"]
        answers = [[], *answers] if runs[0][0]["role"] != "assistant" else answers
        trained = [False] * len(ids)
        for start, stop, run in zip(cuts[::2], [*cuts[1::2], len(ids)], answers, strict=False):
            if any(map(is_masked, run)) and not self.scoring:  # a score is of the whole response
                notes.append(f"an assistant turn {_MARKED}, which is not trained")
            else:
                trained[start:stop] = [True] * (stop - start)
        if not any(trained):
            raise Unusable("a response that is marked as not to be trained")
        return Response(ids, trained)

    def whole(self, prompt: Text, response: Text, tools: list[Any] | None = None) -> list[int]:
        """The ids of a finished conversation, whatever the template leaves out of it."""
        if self.template is not None:
            return self.ids(self._jinja.render(as_messages(prompt, "user") + as_messages(response, "assistant"), tools))
        opening, (ids,), _ = self.encode(prompt, [response])
        return opening + ids

    def render(self, turns: list[Message], tools: list[Any] | None, opening: bool = False) -> str:
        return self._jinja.render(turns, tools, opening)

    def ids(self, text: str) -> list[int]:
        return self._ids([text])[0]

    def decode(self, ids: list[int], special: bool = False) -> str:
        """Text for `ids`. Unless `special`, the tokens that frame turns are left out. Tags such as <think> stay."""
        shown = ids if special else [token for token in ids if token not in self._framing]
        if special and self._segments and (memo := self._segments.memo) is not None:
            return self._segments.decode(ids, memo)
        return self._decoded(shown)

    def _decoded(self, ids: list[int]) -> str:
        tokens = np.array(ids, np.int64)  # transformers would look at each entry of a list
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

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
        if self._segments and (memo := self._segments.memo) is not None:
            return [self._segments.encode(text, memo) for text in texts]
        return self._tokenised(texts)

    def _tokenised(self, texts: list[str]) -> list[list[int]]:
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


def _results_answered(turns: list[Message], index: int) -> list[Message]:
    """The results of this turn's calls, if the assistant goes on straight after them."""
    results = results_after(turns, index) if "tool_calls" in turns[index] else []
    following = turns[index + 1 + len(results) :][:1]
    return results if following and following[0]["role"] == "assistant" else []


def _why_untrained(turn: Message, before: list[Message]) -> str:
    if is_masked(turn):
        return _MARKED
    if all(other["role"] in ("system", "developer") for other in before):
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
