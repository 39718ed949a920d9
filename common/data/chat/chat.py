"""`Chat`: a model's tokenizer with the chat template in use, and the tokens that frame and end its turns.

Its `encode` methods turn rows into ids. encoding.py, turn_by_turn.py and appending.py do that work.
"""

import copy
import re
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from common.data.chat.appending import Appending
from common.data.chat.callformat import CallFormat
from common.data.chat.encoding import Encoded, encode_responses, notes_on_turns
from common.data.chat.lossless import LosslessRenderer
from common.data.chat.segments import Memo, Segments
from common.data.chat.template import Template
from common.data.chat.turn_by_turn import encode_turn_by_turn
from common.data.formats.turns import Malformed, Message, Text, Unusable, as_messages
from common.data.images.stand_ins import STAND_IN
from common.data.images.store import MARKER
from common.data.images.tokens import ImageTokens, text_with_images
from common.files import digest, read_json
from common.hub import ModelSource
from common.messages import Stop, json_object, require

_SLICE_CHARACTERS = 1 << 16
_MAX_VARIANTS = 64  # the results of `with_arguments` that are cached
_REASONING_TOKEN = re.compile("think|thought|reason|channel|message", re.IGNORECASE)


class Chat:
    """`template` is "auto" (the tokenizer's, or raw text without one), "none" (raw text) or a Jinja file.

    `arguments` is a JSON object for the template, such as {"enable_thinking": false}. A model that plaintune exported
    is rendered as it was trained, wherever `template` and `arguments` do not say otherwise. With `complete`, those two
    say everything, and nothing is taken from the model's training. `scoring` is for a reward model, whose users will
    call the template themselves: nothing is then added to what the template renders.
    """

    def __init__(
        self,
        source: ModelSource,
        template: str = "auto",
        arguments: str = "{}",
        scoring: bool = False,
        complete: bool = False,
    ) -> None:
        self.source = source
        self.tokenizer = source.tokenizer
        self.images = ImageTokens(source)
        self.scoring = scoring
        as_trained = {} if complete else source.note  # what plaintune recorded when it exported the model
        self.template = None if template == "auto" and as_trained.get("raw_text") else _find_template(source, template)
        given = json_object("--template-args", arguments, example='{"enable_thinking": false}')
        self.arguments = self._named_by_template(as_trained.get("template_args", {})) | given
        self.added_end = ""
        """The token that we add to end a response, where the template closes a turn with none."""
        self.call_end = ""
        """The token that we add in place of `added_end` to a response that calls a tool."""
        self._closing = ""  # all that follows the text of the last turn, including `added_end`
        self._variants: dict[str, Chat] = {}
        self._segments: Segments | None = None  # made on first use
        self._appending: Appending | None = None  # made on first use
        control_tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, control_tokens)) or r"(?!)")  # (?!) never matches

        if self.template is None:
            require(not self.arguments, "--template-args is set, but no chat template is in use. Leave it out.")
            require(self.tokenizer.eos_token, f"{source.name} has no EOS token to end raw text. Pass --chat-template.")
            return
        description = "the model's chat template" if template == "auto" else f"the chat template {template}"
        try:
            self._compile(self.template)
        except jinja2.TemplateSyntaxError as error:
            raise Stop(f"{description} line {error.lineno}: {error.message}. Correct the template.") from None
        for name in self.arguments:
            require(name in self.template, f"--template-args sets {name!r}, which {description} never reads.")
        self._closing = self.jinja.closing
        # The frames are all empty if the template refused a trial exchange. How it ends a turn is then unknown.
        if not scoring and any(self.jinja.exchange_frames):
            self._ensure_a_stop_token(description)

    def _compile(self, template: str) -> None:
        self.jinja = Template(self.tokenizer, template, self.arguments, self.images)
        self.lossless = LosslessRenderer(self.jinja, as_is=self.scoring)

    def _ensure_a_stop_token(self, description: str) -> None:
        """Sets `added_end` and `call_end`, if the template ends a turn with no token at which generation could stop."""
        eos = self.tokenizer.eos_token or ""
        if not self._closing.strip():  # as in GLM, whose models stop by opening the next turn
            self.added_end = self._first_added_token(self.jinja.before_next("user")) or eos
            self.call_end = self._first_added_token(self.jinja.before_next("tool")) or self.added_end
        elif not self._first_added_token(self._closing):  # the turn ends with mere text
            self.added_end = self.call_end = eos
        self._closing += self.added_end
        require(
            self.added_end or self._first_added_token(self._closing),
            f"Turns of {description} end with no token, and {self.source.name} has no EOS to follow them, so it could "
            "never stop. End them with a token of --add-tokens.",
        )

    # The template.

    def with_arguments(self, more: dict[str, Any]) -> "Chat":
        """A chat whose template gets the arguments in `more` on top of this chat's."""
        if not more or self.template is None:
            return self
        arguments = self.arguments | more
        key = digest(arguments)
        if key not in self._variants:
            if len(self._variants) == _MAX_VARIANTS:
                self._variants.clear()
            variant = copy.copy(self)
            for name, attribute in vars(Chat).items():
                if isinstance(attribute, cached_property):  # its value was rendered with the old arguments
                    vars(variant).pop(name, None)
            variant.arguments = arguments
            variant._segments = self._get_segments()
            variant._appending = None
            variant._compile(self.template)
            self._variants[key] = variant
        return self._variants[key]

    @property
    def arguments_in_use(self) -> dict[str, Any]:
        """The arguments that the template names. They shape the trained text, so runs and exports store them."""
        return self._named_by_template(self.arguments)

    def _named_by_template(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name in (self.template or "")}

    def reads_field(self, name: str) -> bool:
        """Whether the template seems to read this field of a message, as `.name` or as a quoted key."""
        return bool(re.search(rf"""[.'"]{re.escape(name)}\b""", self.template or ""))

    def render(self, turns: list[Message], tools: list[Any] | None, add_generation_prompt: bool = False) -> str:
        """The template's text, unchecked."""
        return self.jinja.render(turns, tools, add_generation_prompt)

    @cached_property
    def user_header(self) -> str:
        """What opens a user's turn, without a last space, which belongs to the next token. Raw text has no header."""
        return self.jinja.user_header if self.template else ""

    @property
    def writes_calls(self) -> bool:
        return self.template is not None and self.jinja.writes_calls

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How the template writes calls and results, or None if grpo.py could not use tools with it."""
        with suppress(Unusable):
            return CallFormat(self)
        return None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokenizer, the processor, the template, its arguments and `scoring`."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str().encode() if backend else self.tokenizer.get_vocab()
        tokenizer = digest(rules, self.tokenizer.special_tokens_map)
        return digest(tokenizer, self.source.processor_fingerprint, self.template, self.arguments, self.scoring)

    # From rows to ids.

    def encode(
        self, prompt: Text, responses: list[Text], tools: list[Any] | None = None, encoded_turns: int = 0
    ) -> Encoded:
        """Ids for the prompt and for each response, such that prompt + response is the tokenised conversation.

        The template may drop text, such as reasoning, from the first `encoded_turns` turns without making the row
        `Unusable`, since the caller has encoded those whole already.
        """
        return encode_responses(self, prompt, responses, tools, encoded_turns)

    def encode_turns(self, prompt: Text, response: Text, tools: list[Any] | None, only_response: bool) -> Encoded:
        """Trains each assistant turn after the context that the model would have when it writes that turn."""
        turns = as_messages(prompt, "user") + as_messages(response, "assistant")
        if len(turns) <= 3:  # too short to gain from `_encode_at_once` or from `remembering`
            return encode_turn_by_turn(self, prompt, response, tools, only_response)
        needs_care = only_response or tools or notes_on_turns(self, turns)
        if not needs_care and (encoded := self._encode_at_once(turns)):
            return encoded
        with self.remembering({}):
            return encode_turn_by_turn(self, prompt, response, tools, only_response)

    def _encode_at_once(self, turns: list[Message]) -> Encoded | None:
        """Renders and tokenises the chat once for all its turns, or returns None where appending.py cannot."""
        if not self.template or self.added_end:
            return None
        if self._appending is None:
            self._appending = Appending(self.jinja, self._get_segments())
        group = self._appending.encode(turns)
        return Encoded(group.prompt, group.responses, []) if group else None

    def encode_text(self, text: str) -> Encoded:
        """Plain text between BOS and EOS, with no template. All but the first token is trained."""
        ids = self.with_bos(self.ids(text))
        closing = self._closing.strip()
        is_closed = closing and text.rstrip().endswith(closing)
        if self.tokenizer.eos_token and not is_closed:
            ids = self.with_eos(ids)
        if len(ids) < 2:
            raise Unusable("empty")
        return Encoded(ids[:1], [ids[1:]], [])

    def whole(self, prompt: Text, response: Text, tools: list[Any] | None = None) -> list[int]:
        """The ids of a finished conversation, with no check that the template has kept all of its text."""
        if self.template is None:
            encoded = self.encode(prompt, [response])
            return encoded.prompt + encoded.responses[0]
        turns = as_messages(prompt, "user") + as_messages(response, "assistant")
        return self.ids(self.jinja.render(turns, tools))

    # The tokens that frame and end turns.

    @cached_property
    def end_of_turn(self) -> str:
        """The token at which a response stops."""
        return self._first_added_token(self._closing) or self.tokenizer.eos_token or ""

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every token that ends a turn: the model's EOS tokens, and those that close a turn in the template."""
        return self._eos_ids | {*self.ids(self.end_of_turn), *self.ids(self.call_end)}

    @cached_property
    def final_ids(self) -> frozenset[int]:
        """Tokens that a finished conversation can end with."""
        return self.stop_ids | frozenset(self.ids(self._closing))

    @cached_property
    def untrained_ids(self) -> list[int]:
        """The template's added tokens that the model has probably never learnt, without BOS and EOS.

        There are none if the end of turn is among the model's EOS tokens. A base model's EOS tokens usually lack it.
        """
        if self.template is None or self._eos_ids.issuperset(self.ids(self.end_of_turn)):
            return []
        frames = "".join([*self._frames(), self.end_of_turn])
        added = self.tokenizer.added_tokens_decoder
        markers = {token for token in self.ids(frames) if token in added and added[token].content.strip()}
        return sorted(markers - self._eos_ids - set(self.bos_ids))

    @cached_property
    def _eos_ids(self) -> frozenset[int]:
        """Every EOS that the tokenizer, the generation config or the model's config names."""
        path = self.source.file("generation_config.json")
        generation_config = read_json(path) if path.is_file() else {}
        declared_eos = [
            self.tokenizer.eos_token_id,
            generation_config.get("eos_token_id"),
            getattr(self.source.config, "eos_token_id", None),
            getattr(self.source.text_config, "eos_token_id", None),
        ]
        ids = []
        for id_or_ids in declared_eos:
            if type(id_or_ids) is int:
                ids.append(id_or_ids)
            elif id_or_ids is not None:
                ids.extend(id_or_ids)
        return frozenset(ids)

    @cached_property
    def bos_ids(self) -> list[int]:
        """The ids that this tokenizer puts before a text: BOS, or nothing."""
        with_special_tokens = self.tokenizer("a")["input_ids"]
        start = with_special_tokens.index(self.ids("a")[0])
        return with_special_tokens[:start]

    @cached_property
    def _framing_ids(self) -> set[int]:
        """The special tokens that frame turns or pad. Those around reasoning do not count, unless they end a turn."""
        in_frames = {token for ids in self.batch_ids(["", *self._frames()]) for token in ids}
        named = {getattr(self.tokenizer, f"{name}_token_id") for name in ("bos", "pad", "unk", "sep", "cls", "mask")}
        candidates = in_frames | self.stop_ids | named
        framing = {
            token_id
            for token_id, token in self.tokenizer.added_tokens_decoder.items()
            if token.special and token_id in candidates and not _REASONING_TOKEN.search(token.content)
        }
        special_stops = {
            token_id for token_id in self.stop_ids if self._control.fullmatch(self.decode([token_id], special=True))
        }
        return framing | special_stops

    def _frames(self) -> list[str]:
        """What the template writes around a question, its answer and the next question."""
        return [*self.jinja.exchange_frames, self.jinja.before_next("user")] if self.template else []

    def _first_added_token(self, text: str) -> str:
        """The first token of `text` that was added to the vocabulary, as markers are, or "" if there is none."""
        added = self.tokenizer.added_tokens_decoder
        for token in self.ids(text):
            if token in added and added[token].content.strip():
                return added[token].content
        return ""

    def has_control_token(self, text: str) -> bool:
        return bool(self._control.search(text))

    def with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.bos_ids)] == self.bos_ids else self.bos_ids + ids

    def with_eos(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [self.tokenizer.eos_token_id] else [*ids, self.tokenizer.eos_token_id]

    # Between text and ids.

    def ids(self, text: str) -> list[int]:
        return self.batch_ids([text])[0]

    def batch_ids(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, without BOS or EOS. Inside `remembering`, known segments are looked up."""
        if self._segments and self._segments.memo is not None:
            return [self._segments.encode(text, self._segments.memo) for text in texts]
        return self._tokenised(texts)

    def _tokenised(self, texts: list[str]) -> list[list[int]]:
        for text in texts:
            if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
                raise Malformed(f"the text holds half of a surrogate pair ({ascii(half[0])}). Remove that character.")
        if any(map(MARKER.search, texts)):
            return [self.images.ids(text) for text in texts]
        # Templates print BOS themselves.
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def has_more_tokens(self, text: str, limit: int) -> bool:
        """Counts a slice at a time, so that a huge text costs no more than one at the limit."""
        if 4 * len(text) <= limit:  # a character has at most four bytes, and so at most four tokens
            return False
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            if count > limit:
                break
            count += len(self.ids(text[start : start + _SLICE_CHARACTERS]))
        return count > limit

    def decode(self, ids: list[int], special: bool = False) -> str:
        """Text for `ids`. Unless `special`, the tokens that frame turns are left out. Tags such as <think> stay."""
        if not special:
            return self.decode_all([token for token in ids if token not in self._framing_ids])
        if self._segments and self._segments.memo is not None:
            return self._segments.decode(ids, self._segments.memo)
        return self.decode_all(ids)

    def decode_all(self, ids: list[int]) -> str:
        """The text of every token. An image's tokens are only named."""
        tokens = np.array(ids, np.int64)  # transformers would look at each entry of a list
        if tokens.max(initial=0) >= STAND_IN:
            return text_with_images(tokens, self._decoded_by_the_tokenizer)
        return self._decoded_by_the_tokenizer(tokens)

    def _decoded_by_the_tokenizer(self, tokens: np.ndarray) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def remembering(self, memo: Memo) -> AbstractContextManager[None]:
        """A context in which text that `memo` has from earlier turns is not tokenised or decoded again."""
        return self._get_segments().remembering(memo)

    def _get_segments(self) -> Segments:
        if self._segments is None:
            added = {token_id: token.content for token_id, token in self.tokenizer.added_tokens_decoder.items()}
            self._segments = Segments(self._tokenised, self.decode_all, self._framing_ids & added.keys(), added)
        return self._segments


def _find_template(source: ModelSource, template: str) -> str | None:
    """The Jinja source that --chat-template stands for, or None for raw text."""
    if template.lower() == "none":
        return None
    if template == "auto":
        return _template_of_model(source)
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Stop(f"--chat-template {template}: {error}. Pass auto, none, or a Jinja file in UTF-8.") from None


def _template_of_model(source: ModelSource) -> str | None:
    template = source.tokenizer.chat_template
    if isinstance(template, dict):
        template = as_one_template(template)
    if not source.file("chat_template.json").is_file():
        return template or None
    of_the_processor = read_json(source.file("chat_template.json"))["chat_template"]
    if template and "image" not in template and "image" in of_the_processor:
        has_parts = "messages | selectattr('content') | rejectattr('content', 'string') | list"
        return _either(has_parts, of_the_processor, template)
    return template or of_the_processor


def as_one_template(named: dict[str, str]) -> str | None:
    """Joins named templates. As in transformers, `tool_use` renders chats with tools, and `default` the rest."""
    if "tool_use" not in named or "default" not in named:
        return named.get("default") or named.get("tool_use")
    return _either("tools is not none", named["tool_use"], named["default"])


def _either(condition: str, template: str, otherwise: str) -> str:
    """A template that is one of two others, by a Jinja `condition`."""
    template, otherwise = template.removesuffix("\n"), otherwise.removesuffix("\n")
    return f"{{% if {condition} %}}\n{template}{{% else %}}\n{otherwise}{{% endif %}}"
