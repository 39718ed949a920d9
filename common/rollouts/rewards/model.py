"""`--reward model:NAME`: the score that plain transformers gives the finished conversation."""

from itertools import chain
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from common import distributed
from common.data import Chat, Group
from common.data.formats.images import digests_in
from common.data.formats.turns import Malformed, Text, Unusable, as_messages
from common.data.images.stand_ins import STAND_IN
from common.hub import EXPORT_NOTE, ModelSource, ReadsNoImages
from common.messages import Stop, require
from common.model import Model, families, load_weights, self_check
from common.model.packs.packing import Pack
from common.model.packs.planning import plan
from common.model.quantisation import Quantize
from common.model.selfcheck import self_check_with_an_image
from common.rollouts.rewards.functions import Inputs, Scores


class RewardModel:
    """A reward model, unsharded on every rank. It reads a completion as text, through its tokenizer and template."""

    def __init__(self, spec: str) -> None:
        source = ModelSource(spec.removeprefix("model:"))
        self.spec = spec
        self.name = "model"
        self.source = source
        require(
            families.is_classifier(source) and source.config.num_labels == 1,
            f"--reward {spec} is not a reward model, which is a sequence classifier with one label. Pass one, such as "
            "the model/ that reward.py wrote.",
        )
        has_format = source.file(EXPORT_NOTE).is_file() or source.tokenizer.chat_template
        self._chat = Chat(source, scoring=True) if has_format else None
        self._max_length = source.max_length(None, default=2**31)  # no limit, unless the model states one
        self._model: Any = None

    def expect_images(self, largest_image: str | None) -> None:
        """Stop if the data has images, and this model would score the responses without seeing them."""
        if largest_image:
            self._require_images()
            self.source.largest_image = largest_image

    def _require_images(self) -> None:
        try:
            self.source.require_images()
        except ReadsNoImages as problem:
            raise Stop(f"--reward {self.spec} would not see the images: {problem}") from None
        require(self._chat, f"--reward {self.spec} has no chat template to show it images in. Choose another.")

    def load(self, dtype: torch.dtype, pack_tokens: int | None, quantize: Quantize) -> None:
        self._model = load_scorer(self.source, dtype, self._max_length, pack_tokens, quantize)
        if not isinstance(self._model, Model):  # plain transformers has loaded it
            self._max_length = min(self._max_length, self.source.tokenizer.model_max_length)

    def score(self, groups: list[Inputs], step: int) -> list[Scores]:
        """Score all groups in one call, which is quicker than one at a time."""
        require(self._model, "Call `load_models` on the rewards before any episode is scored.")
        sequences_by_group = [self._sequences(group) for group in groups]
        scores = scores_of(self._model, sequences_by_group, self.source.text_config.pad_token_id)
        require(
            scores.isfinite().all(), f"Step {step}: --reward {self.spec} gave a non-finite score. Try --precision fp32."
        )
        group_sizes = [len(sequences) for sequences in sequences_by_group]
        return [Scores(group_scores.tolist()) for group_scores in scores.split(group_sizes)]

    def _sequences(self, group: Inputs) -> list[list[int]]:
        try:
            sequences = list(map(self._ids, group.values["prompts"], group.values["completions"]))
        except (Unusable, Malformed) as reason:
            raise Stop(f"--reward {self.spec} cannot read {group.where}: {reason}. Use one that can.") from None
        require(
            max(map(len, sequences)) <= self._max_length,
            f"--reward {self.spec} reads {self._max_length} tokens, fewer than a rollout of {group.where}. "
            "Lower --max-length.",
        )
        return sequences

    def _ids(self, prompt: Text, completion: Text) -> list[int]:
        if digests_in(prompt, completion):
            self._require_images()
        if self._chat:
            return whole_ids(self._chat, prompt, completion)
        text = _plain_text(prompt, "user") + _plain_text(completion, "assistant")
        return self.source.tokenizer(text)["input_ids"]


def _plain_text(text: Text, role: str) -> str:
    return "\n\n".join(turn["content"] for turn in as_messages(text, role))


def whole_ids(chat: Chat, prompt: Text, completion: Text, tools: list[Any] | None = None) -> list[int]:
    """The ids of the finished conversation. If the prompt ends in a prefill, the completion continues that turn."""
    prompt_turns = as_messages(prompt, "user")
    first_reply, *later_turns = as_messages(completion, "assistant")
    if prompt_turns[-1]["role"] == "assistant":
        prefill = prompt_turns[-1]["content"]
        prompt = prompt_turns[:-1]
        completion = [first_reply | {"content": prefill + first_reply["content"]}, *later_turns]
    return chat.whole(prompt, completion, tools)


def load_scorer(
    source: ModelSource, dtype: torch.dtype, max_length: int, pack_tokens: int | None, quantize: Quantize = None
) -> Any:
    """Load a reward model unsharded on this rank. Every rank must call this."""
    options: dict[str, Any] = {"max_length": max_length, "pack_tokens": pack_tokens, "quantize": quantize}
    try:
        model = Model(source, dtype, head="score", trainable=False, **options)
    except Stop:  # an encoder, or a head of several layers
        if quantize:
            raise
        return _load_with_transformers(source, dtype)
    load_weights(model)
    self_check(model)
    return model


def _load_with_transformers(source: ModelSource, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForSequenceClassification

    files = [*source.weight_files, *source.adapter_files]  # reading these properties downloads the files
    folder = files[-1].parent  # the adapter's, if there is one
    model, loading = AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, trust_remote_code=False
    )
    mismatched = [key for key, *_ in loading["mismatched_keys"]]
    missing = sorted({*loading["missing_keys"], *mismatched})
    if missing:
        raise Stop(
            f"The files of {source.name} have no tensor of the right shape for {', '.join(missing[:4])}, so its "
            "scores would be random. Pass a reward model that was saved with its head."
        ) from None
    return model.to(distributed.device()).eval()


@torch.no_grad()
def scores_of(model: Any, groups: list[list[list[int]]], pad: int | None) -> Tensor:
    """One score for each sequence of each group, in one flat tensor. This needs no other rank."""
    device = distributed.device()
    if any(max(ids) >= STAND_IN for ids in chain.from_iterable(groups)):
        require(isinstance(model, Model), "This reward model's head is not one linear layer, so it gets no images.")
        if not model.vision.is_checked:
            self_check_with_an_image(model)
    if not isinstance(model, Model):  # a plain transformers model, which reads one sequence at a time
        sequences = chain.from_iterable(groups)
        return torch.tensor([model(torch.tensor([ids], device=device)).logits.item() for ids in sequences])
    scores = torch.zeros(sum(map(len, groups)), device=device)
    layout = model.route.layout
    packable = [_as_group(sequences, pad) for sequences in groups]
    for pieces in plan(packable, model.pack_tokens, layout, split=True, world=1, branch_tokens=model.branch_tokens):
        pack = Pack(pieces, layout, device)
        scores[pack.responses] = model(pack)
    return scores


def _as_group(sequences: list[list[int]], pad: int | None) -> Group:
    """Make the sequences' common prefix a prompt. Their trailing padding is dropped, in place."""
    for ids in sequences:  # transformers reads the last token that is not padding, also where the pad token is EOS
        while len(ids) > 2 and ids[-1] == pad:
            ids.pop()
    shortest = min(map(len, sequences))
    prefix_length = min(len(commonprefix(sequences)), shortest - 1)  # every response keeps a token
    require(prefix_length, "A reward model needs a prompt of two tokens or more. Remove shorter ones.")
    return Group(sequences[0][:prefix_length], [ids[prefix_length:] for ids in sequences])
