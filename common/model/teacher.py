"""The teacher of a distillation: whether it suits the student, what it alone is shown, and how the two compare."""

import bisect
import json
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from common import distributed
from common.data import Chat, Data, Group, Response, Rows
from common.data.turns import Unusable
from common.data.values import column_key
from common.distributed import utilisation
from common.hub import ModelSource
from common.kernels.twins import Divergence
from common.messages import Stop, require, say, warn
from common.model import accumulation, lora
from common.model.divergence import Logits, divergences
from common.model.model import Model, States
from common.model.packing import Pack, Piece
from common.model.selfcheck import PROBE_TEXT, divergence_kernel
from common.records import Workload


class TeacherFlags(Protocol):
    teacher: str | None
    teacher_context: str | None
    max_length: int | None
    init_from: str | None
    eval_only: bool
    expert_parallel: int


class Comparison(NamedTuple):
    total: Tensor  # the sum of the divergences. Only this has a gradient
    divergence: Tensor  # (R, L), in nats, with zeros past each end
    entropy: Tensor  # likewise, of the student
    token_logp: Tensor  # likewise


class Teacher:
    """Making one, on every rank, checks all that needs no weights."""

    def __init__(self, chat: Chat, data: Data, work: Workload, args: TeacherFlags) -> None:
        self._chat, self._column, self._expert_parallel = chat, args.teacher_context, args.expert_parallel
        student, max_length = chat.source, chat.source.max_length(args.max_length)
        self.source = student if args.teacher is None else ModelSource(args.teacher)
        if self.source is not student:
            self.source.max_length(max_length)
            _refuse_other_ids(student, self.source)
            _report_other_habits(chat, self.source)
        self.longest_context = 0
        """In tokens."""
        self._lengths: dict[Rows, list[int]] = {}
        self._step_samples = work.step_samples
        for name, rows in (("training", data.train), ("evaluation", data.eval)) if self._column else ():
            self._check_contexts(name, rows, max_length, work.new_tokens)
        differs = self.longest_context or self.source.fingerprint != student.fingerprint or args.init_from
        require(
            differs or args.eval_only,
            "The teacher is the starting model itself, and sees only what the student sees. So the loss is 0, and "
            "there is nothing to learn. Pass another --teacher, or a --teacher-context.",
        )

    def prepare(self, model: Model, student: Model) -> None:
        """`model` has the teacher's weights. It may be the student, whose adapters are then turned off."""
        require(
            self._expert_parallel == 1 or model.experts or student.experts,
            "Neither the student nor the teacher has fused experts. Leave --expert-parallel out.",
        )
        self._model, self._student, self._ops = model, student, divergence_kernel(student)
        if student.sharing == 1:  # the self-check may have left it so
            model.context = None

    def context_lengths(self, data: Rows, rows: Sequence[int]) -> list[int]:
        """The `room` that the student's packs must leave, so that the teacher's are no larger than --pack-tokens."""
        return [self._lengths[data][row] for row in rows] if self._column else []

    def compare(
        self, pack: Pack, kind: Divergence, temperature: float, data: Rows | None = None, rows: Sequence[int] = ()
    ) -> Comparison:
        """Runs both models on the student's pack. Its groups are of these `rows`, whose contexts the teacher sees."""
        theirs = self._predict(self._as_shown(pack, data, rows))
        return self._student(pack, own_head=partial(self._compare, pack, theirs, kind, temperature))

    @torch.no_grad()
    def _predict(self, pack: Pack) -> Logits:
        model = self._model
        if model is not self._student and not pack.is_filler:
            utilisation.add_flops(model.arithmetic.flops(pack, with_backward=False))
        with accumulation.head_stays_gathered(model), lora.adapters_off(model) if model.lora else nullcontext():
            return model(pack, own_head=lambda own: own.logits._replace(hidden=own.joined(own.logits.hidden)))

    def _compare(self, pack: Pack, theirs: Logits, kind: Divergence, temperature: float, own: States) -> Comparison:
        weights = torch.ones_like(own.targets, dtype=torch.float32)
        if own.which is not None:  # whose last place is a spare one
            weights = (own.which < own.total).float()
            theirs = theirs._replace(hidden=theirs.hidden[own.which.clamp(max=own.total - 1)])
        total, by_token = divergences(own.logits, theirs, kind, temperature, own.targets, weights, self._ops)
        total = own.part.summed(total) if own.part else total
        return Comparison(total * (not pack.is_filler), *map(pack.by_response, own.joined(by_token).unbind(1)))

    def _as_shown(self, pack: Pack, data: Rows | None, rows: Sequence[int]) -> Pack:
        """The same responses, in the teacher's layout and after its prompts."""
        layout, size = self._model.route.layout, self._model.config.vocab_size
        pieces = pack.pieces
        if self.longest_context and pack.is_made_up:
            pieces = pieces + self._made_up_contexts(pack)
        elif self._column and data:
            pieces = [
                Piece(self._with_context(p.group, data, rows[p.index]), p.index, p.first_response) for p in pieces
            ]
        elif layout == pack.layout and size >= self._student.config.vocab_size:
            return pack
        shown = Pack(pieces, layout, distributed.device(), helped=pack.is_filler)
        shown.is_made_up = pack.is_made_up
        shown.input_ids.clamp_(max=size - 1)  # the student may sample a row of its padding
        return shown

    def _made_up_contexts(self, pack: Pack) -> list[Piece]:
        """For the memory check: as many as a pack can have beside these tokens. None of their tokens is compared."""
        free = self._student.pack_tokens * self._student.sharing - pack.tokens
        count = min(self._step_samples, max(1, -(-free // self.longest_context)))
        return [Piece(Group([0] * self.longest_context, [Response([0], [False])]), 0, 0)] * count

    def _with_context(self, group: Group, data: Rows, row: int) -> Group:
        """It opens the first user turn, or else the text."""
        chat, prompt, header = self._chat, list(group.prompt), self._chat.user_header

        def has_header(count: int) -> bool:
            return header in chat.decode(prompt[:count], special=True)

        if header and has_header(len(prompt)):
            at = bisect.bisect_left(range(len(prompt)), True, key=has_header)
        else:
            at = int(prompt[0] == chat.tokenizer.bos_token_id)
        return Group(prompt[:at] + self._context(data, row) + prompt[at:], group.responses)

    def _context(self, data: Rows, row: int) -> list[int]:
        value = self._cells(data, row).get(column_key(self._column or ""))
        text = (
            ""
            if value is None
            else value
            if isinstance(value, str)
            else json.dumps(value, ensure_ascii=False, default=str)
        )
        return self._chat.ids(f"{text.strip()}\n\n") if text.strip() else []

    @staticmethod
    def _cells(data: Rows, row: int) -> dict[str, object]:
        return {column_key(name): value for name, value in data.columns(row).items()}

    def _check_contexts(self, name: str, data: Rows, max_length: int, new_tokens: int) -> None:
        lengths = self._lengths[data] = [len(self._context(data, row)) for row in range(len(data))]
        if lengths and not any(lengths):
            raise Stop(
                f'{data.where(0)}: --teacher-context needs text in "{self._column}", which no {name} row has (found: '
                f"{', '.join(data.columns(0)) or 'only the prompt'}). Name one of those columns, or fill it in."
            )
        for row, (own, context) in enumerate(zip(data.longest.tolist(), lengths, strict=True)):
            if (needed := own + context + new_tokens) > max_length:
                raise Stop(
                    f'{data.where(row)}: with its "{self._column}", the teacher would read {needed:,} tokens, and '
                    f"--max-length allows {max_length:,}. Raise that, or shorten the row."
                )
        if blank := lengths.count(0):
            where = data.where(lengths.index(0))
            say(f'{blank:,} of {len(data):,} {name} rows have no "{self._column}" to show the teacher, as {where}')
        self.longest_context = max([self.longest_context, *lengths])


def _refuse_other_ids(student: ModelSource, teacher: ModelSource) -> None:
    ours, theirs = ({index: token for token, index in s.tokenizer.get_vocab().items()} for s in (student, teacher))
    start, remedy = f"The teacher {teacher.name} has another tokenizer than {student.name}", "Choose one with the same."
    if ours != theirs:
        index = min(index for index in ours.keys() | theirs.keys() if ours.get(index) != theirs.get(index))
        own, other = (repr(tokens[index]) if index in tokens else "no token" for tokens in (ours, theirs))
        raise Stop(f"{start}: id {index} is {own} to the student, and {other} to the teacher. {remedy}")
    text = f"{PROBE_TEXT}It was 1,234.56 km.\n\n    def f(x):\n\treturn 'Café'"
    for own, other in zip_longest(*(source.tokenizer.tokenize(text) for source in (student, teacher))):
        require(own == other, f"{start}: where the student reads {own!r}, the teacher reads {other!r}. {remedy}")


def _report_other_habits(chat: Chat, teacher: ModelSource) -> None:
    """The teacher reads the student's ids, and so the student's chat template."""
    own, risk = Chat(teacher), "It may not know where an answer ends, so the student may learn never to stop"
    turns, texts = [{"role": role, "content": "Hello"} for role in ("user", "assistant")], []
    for each in (chat, own):
        texts.append("raw text")
        with suppress(Unusable):
            texts[-1] = repr(each.render(turns, None)) if each.template else texts[-1]
    if texts[0] != texts[1]:
        warn(
            f"The teacher has another chat template: it expects {texts[1]}, and is shown the student's {texts[0]}. "
            f"{risk}. Watch train/truncated, or pass the teacher's as --chat-template."
        )
    if own.stop_ids != chat.stop_ids:
        ours, theirs = ([chat.decode([token], special=True) for token in sorted(each.stop_ids)] for each in (chat, own))
        warn(f"The teacher has other stop tokens: {theirs}, and the student {ours}. {risk}. Watch train/truncated.")
