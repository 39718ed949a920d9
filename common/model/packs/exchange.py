"""Gives each rank its packs of a plan, with the tokens that only another rank had."""

from itertools import chain

from common import distributed
from common.data.groups import Group
from common.data.images.stand_ins import images_in
from common.model.packs.packing import Piece


def share_of_this_rank(packs: list[list[Piece]], ranks_per_pack: int = 1) -> list[list[Piece]]:
    """This rank's packs of a plan. Every rank must call this.

    If a group has an `owner`, only that rank has its token ids, so they are fetched from there. `ranks_per_pack`
    neighbouring ranks get the same packs.
    """
    first_pack = distributed.rank() // ranks_per_pack
    packs_at_a_time = distributed.world() // ranks_per_pack
    share = packs[first_pack::packs_at_a_time]
    if all(piece.group.owner is None for piece in chain.from_iterable(packs)):
        return share
    arrived = _exchange_owned_groups(packs, ranks_per_pack)
    return [[piece.with_group(arrived.get(piece.first_response, piece.group)) for piece in pack] for pack in share]


def _exchange_owned_groups(packs: list[list[Piece]], ranks_per_pack: int) -> dict[int, Group]:
    """Send the ids that only this rank has to the ranks that run them. Returns what arrives, by `first_response`."""
    rank, world = distributed.rank(), distributed.world()
    outgoing: list[dict[int, Group]] = [{} for _ in range(world)]
    for pack_index, pack in enumerate(packs):
        owned = {piece.first_response: _to_send(piece.group) for piece in pack if piece.group.owner == rank}
        first_rank = pack_index * ranks_per_pack % world
        for receiver in range(first_rank, first_rank + ranks_per_pack):
            outgoing[receiver] |= owned

    arrived: dict[int, Group] = {}
    for groups in distributed.exchange(outgoing):
        arrived |= groups
    return arrived


def _to_send(group: Group) -> Group:
    """The group without an owner, since the receiver will have its ids, and with the images that they stand for."""
    sent = Group(group.prompt, group.responses)
    if group.images:
        digests = {image.digest for ids in group.responses for image in images_in([*group.prompt, *ids])}
        sent.images = [image for image in group.images if image.digest in digests]
    return sent
