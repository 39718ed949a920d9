"""How ranks divide the groups of a step among them, and how they share the results."""

from collections.abc import Iterator

from common import distributed
from common.rollouts.episodes import Rollout


def claim_indices(counter_name: str, count: int, concurrency: int) -> Iterator[int]:
    """Yield the indices of the groups that this rank runs, out of `count` groups.

    Each rank is dealt its first `concurrency` in turn, so timing decides nothing if that covers all groups. The rest go
    to whichever rank has room, through one shared counter, at one request for each index and a last one for each rank.
    """
    world = distributed.world()
    dealt_count = min(count, concurrency * world)
    yield from range(distributed.rank(), dealt_count, world)
    if dealt_count == count:
        return
    while True:
        claims_so_far = distributed.count(counter_name, 1)  # adds this claim to those of all ranks
        index = dealt_count + claims_so_far - 1
        if index >= count:
            return
        yield index


def share_rollouts(local: dict[int, Rollout], with_tokens: bool) -> list[Rollout]:
    """Return the rollouts of all ranks, in the order of their keys. Only the `local` ones keep their log lines."""
    if with_tokens:
        to_send = local
    else:
        local = {index: rollout.owned_by(distributed.rank()) for index, rollout in local.items()}
        to_send = {index: rollout.without_tokens() for index, rollout in local.items()}
    by_rank = distributed.gather({index: rollout._replace(lines=[]) for index, rollout in to_send.items()})
    rollouts: dict[int, Rollout] = {}
    for received in by_rank:
        rollouts |= received
    rollouts |= local
    return [rollouts[index] for index in sorted(rollouts)]
