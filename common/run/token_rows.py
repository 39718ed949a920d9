"""Chooses the rows of the embedding and the head that a LoRA run trains.

LoRA leaves the head alone, so it could never learn an end of turn that the base model was not taught.
"""

from common.data import Chat
from common.messages import require, say
from common.records import Workload, earlier_releases
from common.run import checkpoint
from common.run.claim import Claim


def choose(chat: Chat, claim: Claim, work: Workload | None) -> list[int]:
    """The ids of the tokens whose rows train. A run that starts from a checkpoint trains the rows that it holds."""
    added_ids = chat.source.trained_ids
    if claim.checkpoint:
        return earlier_releases.trained_token_rows(claim.before, added_ids)
    if claim.init_from:
        return earlier_releases.trained_token_rows(checkpoint.config_of(claim.init_from), added_ids)
    learns_from_rewards_alone = work and work.samples and not work.teacher
    if learns_from_rewards_alone:  # no target text imposes the template's end of turn
        return added_ids
    return sorted({*added_ids, *chat.untrained_ids})


def announce(chat: Chat, work: Workload | None) -> None:
    """Name the tokens whose rows LoRA trains, or stop if the sampling engine could not load those rows."""
    source = chat.source
    names = ", ".join(source.tokenizer.convert_ids_to_tokens(source.trained_ids))
    samples_with_vllm = work and work.engine
    require(
        not samples_with_vllm,
        f"{source.name} has yet to learn {names}, whose rows vLLM's adapters cannot hold. Teach it the chat "
        "template with sft.py first, or leave out --engine or --lora-rank.",
    )
    say(f"LoRA also trains the rows of {names}, which the model has yet to learn")
