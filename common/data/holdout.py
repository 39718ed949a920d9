"""Keeps what is evaluated out of training.

Two rows belong to one chat when a turn that one of them trains also occurs in the other, after the same turns. Such
rows stay on one side. A turn that many different chats open with, such as a greeting or a worked example, ties no rows
together: it is trained, and the held-out rows only see it.
"""

import numpy as np

from common.data.groups import Group, Response, shared_length, trained_flags
from common.data.mixture import Mixture
from common.messages import require, warn

_MANY_CHATS = 8


class SharedTurns:
    """The assistant turns of some rows of one or two tables. Those rows are numbered from 0, in the order given."""

    def __init__(self, *parts: tuple[Mixture, np.ndarray]) -> None:
        turns = np.concatenate([table.turns(rows) for table, rows in parts])
        counts = np.concatenate([table.records["turns"][rows] for table, rows in parts])
        self._rows = len(counts)
        self._row, self._trained, last = np.repeat(np.arange(len(counts)), counts), turns["trained"], turns["last"]
        hashes, self._turn = np.unique(turns["hash"], return_inverse=True)
        self._turns = len(hashes)

        # A chat is known by the last turn of its longest row.
        chat = np.zeros(self._rows, np.int64)
        chat[self._row[last]] = self._turn[last]
        is_longest = ~self._among(~last)[chat]
        inner = ~last & is_longest[self._row]
        in_chats = np.unique(self._turn[inner] * self._turns + chat[self._row[inner]]) // max(1, self._turns)
        self._ties = last | (np.bincount(in_chats, minlength=self._turns) <= _MANY_CHATS)[self._turn]

    def chats(self, prompt_hashes: np.ndarray) -> np.ndarray:
        """For each row, the lowest prompt hash of all the rows that must stay on its side."""
        ties = self._ties & self._among(self._ties & self._trained)[self._turn]
        ties &= np.bincount(self._turn[ties], minlength=self._turns)[self._turn] > 1
        if not ties.any():
            return prompt_hashes
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        prompts, prompt = np.unique(prompt_hashes, return_inverse=True)
        size = len(prompts) + self._turns
        edges = prompt[self._row[ties]], len(prompts) + self._turn[ties]
        _, component = connected_components(coo_array((np.ones(ties.sum()), edges), (size, size)), directed=False)
        lowest = np.full(size, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(lowest, component[: len(prompts)], prompts)
        return lowest[component[prompt]]

    def tied_to(self, held: np.ndarray) -> np.ndarray:
        """For each row, whether it shares a chat with one that is `held`."""
        theirs = self._ties & held[self._row]
        shares = self._trained & self._among(theirs)[self._turn] | self._among(theirs & self._trained)[self._turn]
        return np.bincount(self._row[self._ties & shares], minlength=self._rows) > 0

    def trained_elsewhere(self, held: np.ndarray, training: np.ndarray) -> dict[int, int]:
        """Each `held` row that has a turn which is trained too, with a `training` row that has the last such turn."""
        trainer, theirs = np.full(self._turns, -1), self._trained & training[self._row]
        trainer[self._turn[theirs]] = self._row[theirs]
        ours = self._trained & held[self._row] & (trainer[self._turn] >= 0)
        return dict(zip(self._row[ours].tolist(), trainer[self._turn[ours]].tolist(), strict=True))

    def _among(self, entries: np.ndarray) -> np.ndarray:
        """For each distinct turn, whether it is one of these."""
        return np.bincount(self._turn[entries], minlength=self._turns) > 0


def hold_out(chats: np.ndarray, size: int | None, spec: str) -> np.ndarray:
    """Whole chats, in the order of their hashes, up to `size` rows. The seed plays no part, so runs compare."""
    wanted = min(len(chats) // 20, 512) if size is None else size
    require(
        wanted < len(chats),
        f"--eval-size {wanted} leaves none of the {len(chats)} usable rows of {spec} to train on. Lower it.",
    )
    _, chat_of_row, counts = np.unique(chats, return_inverse=True, return_counts=True)
    chosen, room = np.zeros(len(counts), bool), wanted
    for chat, count in enumerate(counts):
        if not room:
            break
        if count <= room:
            chosen[chat], room = True, room - count
    if room:
        warn(f"Holding out {wanted - room} rows, not {wanted}: rows that share a prompt or a chat stay on one side.")
    return chosen[chat_of_row]


def only_seeing(trained: Group, held: Group) -> Group:
    """`held`, in which the tokens that it starts with like `trained` are only seen. It may be left with no response."""
    responses: list[list[int]] = []
    for ids in held.responses:
        shared = max(shared_length(held.prompt + ids, trained.prompt + other) for other in trained.responses)
        flags = [flag and place >= shared for place, flag in enumerate(trained_flags(ids), len(held.prompt))]
        responses += [Response(ids, flags)] if any(flags) else []
    return Group(held.prompt, responses)
