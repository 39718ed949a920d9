"""`--reward model:NAME`: the score that plain transformers gives the finished conversation."""

from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from common import distributed
from common.data import Chat, Group
from common.data.turns import Malformed, Text, Unusable, as_messages
from common.hub import EXPORT_NOTE, ModelSource
from common.messages import Stop, require
from common.model import Model, families, load_weights, self_check
from common.model.packing import Pack
from common.model.planning import plan
from common.rollouts.rewards.functions import Inputs, Scores


class RewardModel:
    """Whole on every rank. It reads a completion as text, through its own tokenizer and template."""

    def __init__(self, spec: str) -> None:
        self.spec, self.name = spec, "model"
        self.source = source = ModelSource(spec.removeprefix("model:"))
        require(
            families.is_classifier(source) and source.config.num_labels == 1,
            f"--reward {spec} is not a reward model, which is a sequence classifier with one label. Pass one, such as "
            "the model/ that reward.py wrote.",
        )
        has_format = source.file(EXPORT_NOTE).is_file() or source.tokenizer.chat_template
        self._chat = Chat(source, scoring=True) if has_format else None
        self._context = source.max_length(None, default=2**31)
        self._model: Any = None

    def load(self, dtype: torch.dtype, pack_tokens: int | None) -> None:
        self._model = load_scorer(self.source, dtype, self._context, pack_tokens)
        if not isinstance(self._model, Model):
            self._context = min(self._context, self.source.tokenizer.model_max_length)

    def score(self, groups: list[Inputs], step: int) -> list[Scores]:
        """All at once, which is quicker."""
        require(self._model, "Call `load_models` on the rewards before any episode is scored.")
        sequences = list(map(self._sequences, groups))
        scores = scores_of(self._model, sequences, self.source.text_config.pad_token_id)
        require(
            scores.isfinite().all(), f"Step {step}: --reward {self.spec} gave a non-finite score. Try --precision fp32."
        )
        return [Scores(own.tolist()) for own in scores.split(list(map(len, sequences)))]

    def _sequences(self, group: Inputs) -> list[list[int]]:
        try:
            sequences = list(map(self._ids, group.values["prompts"], group.values["completions"]))
        except (Unusable, Malformed) as reason:
            raise Stop(f"--reward {self.spec} cannot read {group.where}: {reason}. Use one that can.") from None
        require(
            max(map(len, sequences)) <= self._context,
            f"--reward {self.spec} reads {self._context} tokens, fewer than a rollout of {group.where}. "
            "Lower --max-length.",
        )
        return sequences

    def _ids(self, prompt: Text, completion: Text) -> list[int]:
        if self._chat:
            return whole_ids(self._chat, prompt, completion)
        parts = as_messages(prompt, "user"), as_messages(completion, "assistant")
        asked, said = ("\n\n".join(turn["content"] for turn in part) for part in parts)
        return self.source.tokenizer(asked + said)["input_ids"]


def whole_ids(chat: Chat, prompt: Text, completion: Text, tools: list[Any] | None = None) -> list[int]:
    """Of the finished conversation. A completion goes on from a prefill."""
    turns, (first, *later) = as_messages(prompt, "user"), as_messages(completion, "assistant")
    if turns[-1]["role"] == "assistant":
        prompt, completion = turns[:-1], [first | {"content": turns[-1]["content"] + first["content"]}, *later]
    return chat.whole(prompt, completion, tools)


def load_scorer(source: ModelSource, dtype: torch.dtype, max_length: int, pack_tokens: int | None) -> Any:
    """Whole on this rank. Every rank must call this."""
    try:
        model = Model(source, dtype, head="score", max_length=max_length, pack_tokens=pack_tokens, trainable=False)
    except Stop:  # an encoder, or a head of several layers
        from transformers import AutoModelForSequenceClassification as Classifier

        folder = [*source.weight_files, *source.adapter_files][-1].parent  # which downloads them
        options = {"output_loading_info": True, "ignore_mismatched_sizes": True, "trust_remote_code": False}
        own, loading = Classifier.from_pretrained(folder, dtype=dtype, **options)
        if missing := sorted({*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}):
            raise Stop(
                f"The files of {source.name} have no tensor of the right shape for {', '.join(missing[:4])}, so its "
                "scores would be random. Pass a reward model that was saved with its head."
            ) from None
        return own.to(distributed.device()).eval()
    load_weights(model)
    self_check(model)
    return model


@torch.no_grad()
def scores_of(model: Any, groups: list[list[list[int]]], pad: int | None) -> Tensor:
    """One for each sequence of each group. It needs no other rank."""
    device = distributed.device()
    if not isinstance(model, Model):
        return torch.tensor(
            [model(torch.tensor([ids], device=device)).logits.item() for each in groups for ids in each]
        )
    scores, layout = torch.zeros(sum(map(len, groups)), device=device), model.route.layout
    for pieces in plan([_as_group(each, pad) for each in groups], model.pack_tokens, layout, split=True, world=1):
        pack = Pack(pieces, layout, device)
        scores[pack.responses] = model(pack)
    return scores


def _as_group(sequences: list[list[int]], pad: int | None) -> Group:
    """transformers reads the last token that is not padding, also where the pad token is EOS."""
    for ids in sequences:
        while len(ids) > 2 and ids[-1] == pad:
            ids.pop()
    shared = min(len(commonprefix(sequences)), min(map(len, sequences)) - 1)
    require(shared, "A reward model needs a prompt of two tokens or more. Remove shorter ones.")
    return Group(sequences[0][:shared], [ids[shared:] for ids in sequences])
