"""The teacher of a distillation: what it alone is shown, and how its predictions compare with the student's.

A row's *context* is the text in its --teacher-context column. It goes into the teacher's prompt, but not the student's.
"""

import bisect
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import distributed
from common.data import Chat, Data, Group, Response, Rows
from common.data.images.stand_ins import STAND_IN
from common.distributed import utilisation
from common.hub import ModelSource
from common.kernels.reference import Divergence
from common.messages import Stop, require, say, shorten
from common.model.layers.divergence import Logits, divergences
from common.model.lora import lora
from common.model.model import Model, States
from common.model.packs.packing import Pack, Piece
from common.model.parallel import accumulation
from common.model.selfcheck import divergence_kernel
from common.model.teacher_checks import compare_templates, require_same_expansion, require_same_tokenizer
from common.records import Workload


class Comparison(NamedTuple):
    """The student against the teacher, on one pack. Each (R, L) table has zeros past the end of each response."""

    total: Tensor  # the sum of the divergences. Only this has a gradient
    divergence: Tensor  # (R, L), in nats
    entropy: Tensor  # (R, L), of the student
    token_logp: Tensor  # (R, L), of the student


class Teacher:
    """Construct it on every rank, which runs the checks that need no weights. `prepare` then gives it the models."""

    def __init__(self, chat: Chat, data: Data, work: Workload, args: Any) -> None:
        """`args` are those of distill.py, which has --teacher and --teacher-context."""
        self._chat = chat
        self._context_column = args.teacher_context
        self._expert_parallel = args.expert_parallel
        self._step_samples = work.step_samples

        student = chat.source
        self.source = student if args.teacher is None else ModelSource(args.teacher)
        if self.source is not student:
            self.source.max_length(data.max_length)  # stops if the teacher cannot read that many tokens
            require_same_tokenizer(student, self.source)
            compare_templates(chat, self.source)
            self.source.see_images_like(student)
            require_same_expansion(chat, self.source)
        has_more_tokens = len(self.source.tokenizer) > len(student.tokenizer)
        self._shared_vocabulary = len(student.tokenizer) if has_more_tokens else None
        """If the teacher's tokenizer is larger than the student's: how many ids to compare, from id 0. Else None."""

        self.longest_context = 0
        """The tokens of the longest context that the teacher is shown."""
        self._context_lengths: dict[Rows, np.ndarray] = {}
        if self._context_column:
            self._measure_contexts("training", data.train, data.max_length, work.new_tokens)
            self._measure_contexts("evaluation", data.eval, data.max_length, work.new_tokens)
        self._require_something_to_learn(student, args)

    def _measure_contexts(self, split: str, data: Rows, max_length: int, new_tokens: int) -> None:
        """Note the length of each row's context. Stop if no row has one, or if one makes its row too long.

        `split` names `data` in messages, and `new_tokens` is the most tokens in a sampled response.
        """
        column = self._context_column
        lengths = data.context_lengths(column)  # in tokens, and 0 for a row without a context
        if len(data) and not lengths.any():
            raise Stop(
                f'{data.where(0)}: --teacher-context needs text in "{column}", which no {split} row has (found: '
                f"{', '.join(data.columns(0)) or 'only the prompt'}). Name one of those columns, or fill it in."
            )
        long_rows = np.flatnonzero(data.longest + lengths + new_tokens > max_length)
        if len(long_rows):
            raise Stop(
                f'{data.where(long_rows[0])}: with its "{column}", the row is longer than --max-length. To drop such '
                "rows, give `load_data` that column as its `context`."
            )
        blank_rows = np.flatnonzero(lengths == 0)
        if len(blank_rows):
            where = data.where(blank_rows[0])
            blank_count = len(blank_rows)
            say(f'{blank_count:,} of {len(data):,} {split} rows have no "{column}" to show the teacher, as {where}')
        self._context_lengths[data] = lengths
        self.longest_context = max(self.longest_context, int(lengths.max(initial=0)))

    def _require_something_to_learn(self, student: ModelSource, args: Any) -> None:
        if args.dry_run and self.source is not student:  # a dry run downloads no weights to compare
            return
        sees_more = self.longest_context > 0
        can_disagree = sees_more or self.source.fingerprint != student.fingerprint or args.init_from
        require(
            can_disagree or args.eval_only,
            "The teacher is the starting model itself, and sees only what the student sees. So the loss is 0, and "
            "there is nothing to learn. Pass another --teacher, or a --teacher-context.",
        )

    @property
    def model(self) -> Model:
        return self._model

    def show_examples(self, data: Rows, count: int) -> None:
        """Print the first rows' prompts as the teacher sees them, if it sees more than the student."""
        if not self._context_column:
            return
        first_rows = range(min(count, len(data)))
        for row, group in enumerate(data.groups(first_rows)):
            prompt = self._chat.decode(self._with_context(group, data, row).prompt, special=True)
            say(f"the teacher's prompt ({data.where(row)})\n  {shorten(prompt, 4000)!r}")

    def prepare(self, model: Model, student: Model) -> None:
        """`model` has the teacher's weights. It may be the student, whose adapters are then turned off."""
        require(
            self._expert_parallel == 1 or model.experts or student.experts,
            "Neither the student nor the teacher has fused experts. Leave --expert-parallel out.",
        )
        self._model = model
        self._student = student
        self._ops = divergence_kernel(student)
        student.teacher_layout = model.route.layout  # the teacher lays the student's packs out again
        # The self-check may have moved the student to the padded layout, which has no context parallelism. Each rank
        # then has different packs, so the teacher must do without context parallelism too.
        if student.ranks_per_pack == 1:
            model.context_parallel_group = None

    def context_lengths(self, data: Rows, rows: Sequence[int]) -> list[int]:
        """The tokens of each row's context. As `room` for `Model.packs`, they keep the teacher's packs in budget."""
        return self._context_lengths[data][list(rows)].tolist() if self._context_column else []

    def compare(
        self, pack: Pack, kind: Divergence, temperature: float, data: Rows | None = None, rows: Sequence[int] = ()
    ) -> Comparison:
        """Run both models on the student's pack. The batch's group i gets its context from row `rows[i]` of `data`."""
        teacher_logits = self._predict(self._pack_for_teacher(pack, data, rows))
        return self._student(pack, custom_head=partial(self._compare_logits, pack, teacher_logits, kind, temperature))

    @torch.no_grad()
    def _predict(self, pack: Pack) -> Logits:
        """The teacher's logits for all of the pack's trained tokens, as its last states and its head's weights."""
        model = self._model
        if model is not self._student and not pack.is_filler:
            utilisation.add_flops(model.arithmetic.flops(pack, with_backward=False))
        without_adapters = lora.adapters_off(model) if model.lora else nullcontext()
        with accumulation.head_stays_gathered(model), without_adapters:
            return model(pack, custom_head=_logits_of_whole_pack)

    def _compare_logits(
        self, pack: Pack, teacher_logits: Logits, kind: Divergence, temperature: float, student: States
    ) -> Comparison:
        if student.place_index is None:
            token_weights = pack.target_uses
        else:  # this rank has a slice of the pack, whose last place is a spare one that must not count
            token_weights = F.pad(pack.target_uses, (0, 1))[student.place_index]
            # Take the teacher's states for the same places. Any state does for the spare place.
            place_index = student.place_index.clamp(max=student.place_count - 1)
            teacher_logits = teacher_logits._replace(hidden=teacher_logits.hidden[place_index])
        if self._shared_vocabulary:
            teacher_logits = teacher_logits.first(self._shared_vocabulary)

        total, by_token = divergences(
            student.logits, teacher_logits, kind, temperature, student.targets, token_weights, self._ops
        )
        if student.context_slice:
            total = student.context_slice.summed(total)
        pack_weight = 0 if pack.is_filler else 1  # a filler pack adds nothing, but still runs its backward pass
        total = total * pack_weight
        divergence, entropy, token_logp = map(pack.by_response, student.joined(by_token).unbind(1))
        return Comparison(total, divergence, entropy, token_logp)

    def _pack_for_teacher(self, pack: Pack, data: Rows | None, rows: Sequence[int]) -> Pack:
        """The responses of the student's pack, in the teacher's layout and after the teacher's prompts."""
        layout = self._model.route.layout
        teacher_vocab_size = self._model.config.vocab_size
        if self.longest_context and pack.is_made_up:
            pieces = pack.pieces + self._made_up_contexts(pack)
        elif self._context_column and data:
            pieces = [
                piece.with_group(self._with_context(piece.group, data, rows[piece.index])) for piece in pack.pieces
            ]
        elif layout != pack.layout or teacher_vocab_size < self._student.config.vocab_size:
            pieces = pack.pieces  # the same tokens, in a new pack that has the teacher's layout and ids
        else:
            return pack
        # The teacher's pack is a filler whenever the student's is one.
        teacher_pack = Pack(pieces, layout, distributed.device(), pack.is_filler, pack.is_made_up)
        pack.align_targets(teacher_pack)  # a token that two rows share may follow different contexts
        # The student may sample an id in its vocabulary's padding, for which the teacher has no embedding.
        ids = teacher_pack.input_ids
        ids.masked_fill_((ids >= teacher_vocab_size) & (ids < STAND_IN), teacher_vocab_size - 1)
        return teacher_pack

    def _made_up_contexts(self, pack: Pack) -> list[Piece]:
        """For the memory check: made-up contexts of the longest length, to fill up `pack`. None has a trained token."""
        free_tokens = self._student.pack_tokens * self._student.ranks_per_pack - pack.tokens
        count_to_fill = max(1, math.ceil(free_tokens / self.longest_context))
        count = min(self._step_samples, count_to_fill)  # each sample of a step has at most one context
        untrained_response = Response([0], [False])
        context = Group([0] * self.longest_context, [untrained_response])
        return [Piece(context, 0, 0)] * count

    def _with_context(self, group: Group, data: Rows, row: int) -> Group:
        """The group with the row's context inserted into its prompt."""
        prompt = list(group.prompt)
        start = self._context_start(prompt)
        return Group(prompt[:start] + data.context(self._context_column, row) + prompt[start:], group.responses)

    def _context_start(self, prompt: list[int]) -> int:
        """The token index at which a context goes: after the first user turn's header, or else after any BOS token."""
        header = self._chat.user_header

        def prefix_has_header(length: int) -> bool:
            return header in self._chat.decode(prompt[:length], special=True)

        if header and prefix_has_header(len(prompt)):
            # The length of the shortest prefix that has the whole header.
            return bisect.bisect_left(range(len(prompt)), True, key=prefix_has_header)
        return 1 if prompt[0] == self._chat.tokenizer.bos_token_id else 0


def _logits_of_whole_pack(states: States) -> Logits:
    return states.logits._replace(hidden=states.joined(states.logits.hidden))
