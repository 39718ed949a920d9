"""Keeps what is evaluated out of training.

Rows are *tied* if they must stay on one side of the split. Rows that ask the same question are tied, whatever their
system turns, their spacing and their answers. So are the rows of one chat, where a turn that one row trains also occurs
in another. An exchange that many different chats open with, such as a greeting or a worked example, ties no rows
together: it is trained, and held-out rows only see it.

`separate` in filtering.py chooses the keys that `hold_out` splits by. It starts from each row's prompt hash, and has
`SharedTurns.chats` give tied rows one key.
"""

import numpy as np

from common.data.cache.mixture import Mixture
from common.data.groups import Group, Response, shared_length, trained_flags
from common.messages import require, warn

_MANY_CHATS = 8  # an opening exchange that more chats than this share ties no rows together
_ROWS_PER_ASKING = 20  # a question is rare if at most one row in this many asks it, or at most _MANY_CHATS rows do
_ROWS_PER_HELD_ROW = 20  # by default, one row in this many is held out
_MAX_DEFAULT_HELD_ROWS = 512


class SharedTurns:
    """Finds the ties among some rows of one or two tables. Those rows are numbered from 0, in the order given.

    An *entry* is one occurrence of an assistant turn in a row. Two turns are the same only if the turns that lead to
    them are the same too. Distinct turns and questions are known by number.
    """

    def __init__(self, *parts: tuple[Mixture, np.ndarray]) -> None:
        """Each part is a table and some of its rows, in rising order."""
        stored = np.concatenate([table.turns(rows) for table, rows in parts])
        stored_per_row = np.concatenate([table.records["turns"][rows] for table, rows in parts])
        self._row_count = len(stored_per_row)
        rows = np.repeat(np.arange(self._row_count), stored_per_row)
        is_question = stored["is_question"]

        # These two arrays have one value for each occurrence of a question.
        self._asking_row, self._question = _tying_questions(rows[is_question], stored[is_question], self._row_count)

        # These arrays have one value for each entry.
        entries = stored[~is_question]
        self._row = rows[~is_question]
        self._is_trained = entries["trained"]
        distinct_hashes, self._turn = np.unique(entries["hash"], return_inverse=True)
        self._turn_count = max(1, len(distinct_hashes))  # rows that are only prompts have no turns
        # A row's last turn can always tie. An earlier turn can tie unless it opens many chats.
        self._can_tie = entries["last"] | ~self._opens_many_chats(entries["last"])

    def chats(self, prompt_hashes: np.ndarray) -> np.ndarray:
        """For each row, a key for its chat: the lowest prompt hash of all the rows that must stay on its side."""
        # An entry ties if some row trains its turn, and another entry that can tie has that turn too.
        is_candidate = self._can_tie & self._same_turn_as(self._can_tie & self._is_trained)
        candidates_per_turn = np.bincount(self._turn[is_candidate], minlength=self._turn_count)
        is_tying_entry = is_candidate & (candidates_per_turn[self._turn] > 1)
        is_repeated_question = np.bincount(self._question)[self._question] > 1
        some_rows_are_tied = is_tying_entry.any() or is_repeated_question.any()
        if not some_rows_are_tied:
            return prompt_hashes

        # A link is a turn or a question that rows share. The questions are numbered after the turns.
        rows = np.concatenate([self._row[is_tying_entry], self._asking_row[is_repeated_question]])
        links = np.concatenate([self._turn[is_tying_entry], self._turn_count + self._question[is_repeated_question]])
        return _lowest_connected_hashes(prompt_hashes, rows, links)

    def tied_to(self, is_held: np.ndarray) -> np.ndarray:
        """For each row, whether it shares a question or a chat with a held-out row."""
        held_entries = self._can_tie & is_held[self._row]
        trains_a_held_turn = self._is_trained & self._same_turn_as(held_entries)
        has_a_scored_turn = self._same_turn_as(held_entries & self._is_trained)  # when held out, trained means scored
        shares_a_turn = self._can_tie & (trains_a_held_turn | has_a_scored_turn)
        shares_a_question = np.isin(self._question, self._question[is_held[self._asking_row]])
        tied_rows = np.concatenate([self._row[shares_a_turn], self._asking_row[shares_a_question]])
        return np.bincount(tied_rows, minlength=self._row_count) > 0

    def trained_elsewhere(self, is_held: np.ndarray) -> dict[int, int]:
        """Map each held-out row that has a leaked turn to a training row that trains its latest leaked turn.

        A turn is *leaked* if a held-out row scores it and a training row trains it.
        """
        training_entries = self._is_trained & ~is_held[self._row]
        training_row_of_turn = np.full(self._turn_count, -1)  # -1 where no training row trains the turn
        training_row_of_turn[self._turn[training_entries]] = self._row[training_entries]  # any one row will do

        leaked = self._is_trained & is_held[self._row] & (training_row_of_turn[self._turn] >= 0)
        held_rows = self._row[leaked].tolist()
        training_rows = training_row_of_turn[self._turn[leaked]].tolist()
        # A row's entries are in the order of its turns, so its latest leaked turn overwrites the earlier ones.
        return dict(zip(held_rows, training_rows, strict=True))

    def _opens_many_chats(self, is_last: np.ndarray) -> np.ndarray:
        """For each entry, whether its turn occurs in over `_MANY_CHATS` chats that go on after it.

        A chat is known by the last turn of its longest row, which is a row that no other row continues.
        """
        last_turn_of_row = np.zeros(self._row_count, np.int64)
        last_turn_of_row[self._row[is_last]] = self._turn[is_last]
        is_continued_turn = self._turns_in(~is_last)
        is_longest_row = ~is_continued_turn[last_turn_of_row]

        # An inner entry is a turn of a chat's longest row, other than that row's last turn.
        is_inner = ~is_last & is_longest_row[self._row]
        chat_of_inner_entry = last_turn_of_row[self._row[is_inner]]
        # Each (turn, chat) pair is packed into one number, from which the division recovers the turn.
        distinct_pairs = np.unique(self._turn[is_inner] * self._turn_count + chat_of_inner_entry)
        chats_per_turn = np.bincount(distinct_pairs // self._turn_count, minlength=self._turn_count)
        return (chats_per_turn > _MANY_CHATS)[self._turn]

    def _turns_in(self, selected: np.ndarray) -> np.ndarray:
        """For each distinct turn, whether a `selected` entry has it."""
        return np.bincount(self._turn[selected], minlength=self._turn_count) > 0

    def _same_turn_as(self, selected: np.ndarray) -> np.ndarray:
        """For each entry, whether a `selected` entry has the same turn."""
        return self._turns_in(selected)[self._turn]


def _tying_questions(rows: np.ndarray, asked: np.ndarray, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and the question's number, for each occurrence of a question that ties rows together.

    `asked` has a TURN record for each occurrence, and `rows` has its row. A record hashes the user's text and,
    apart from it, the *setting*: the system turn, and for an environment or an agent the row's other columns too.

    A question is usually the text alone. But a text that comes with more settings than the data has distinct texts (and
    with more than two), as "Classify this." may, is a mere instruction. The question is then the (text, setting) pair.

    A row's last question always ties. An earlier one that very many rows ask, such as a greeting, ties none.
    """
    texts, text_number = np.unique(asked["hash"], return_inverse=True)
    pair_hashes = asked["hash"] ^ asked["setting"]  # one hash for each (text, setting) pair
    pairs, first_occurrence_of_pair, pair_number = np.unique(pair_hashes, return_index=True, return_inverse=True)
    settings_per_text = np.bincount(text_number[first_occurrence_of_pair], minlength=len(texts))
    is_instruction = settings_per_text[text_number] > max(2, len(texts))
    question = np.where(is_instruction, len(texts) + pair_number, text_number)  # pairs are numbered after the texts

    times_asked = np.bincount(question, minlength=len(texts) + len(pairs))[question]
    is_rare = times_asked <= max(_MANY_CHATS, row_count // _ROWS_PER_ASKING)
    is_tying = asked["last"] | is_rare
    return rows[is_tying], question[is_tying]


def _lowest_connected_hashes(prompt_hashes: np.ndarray, rows: np.ndarray, links: np.ndarray) -> np.ndarray:
    """For each row, the lowest prompt hash in its connected component.

    The graph has a node for each distinct prompt and each link, and an edge from the prompt of `rows[i]` to `links[i]`.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    distinct_hashes, prompt_nodes = np.unique(prompt_hashes, return_inverse=True)
    link_nodes = len(distinct_hashes) + links
    node_count = link_nodes.max() + 1
    graph = coo_array((np.ones(len(rows)), (prompt_nodes[rows], link_nodes)), (node_count, node_count))
    _, component = connected_components(graph, directed=False)

    lowest_hash_of_component = np.full(node_count, np.iinfo(np.uint64).max, np.uint64)
    component_of_prompt = component[: len(distinct_hashes)]
    np.minimum.at(lowest_hash_of_component, component_of_prompt, distinct_hashes)
    return lowest_hash_of_component[component[prompt_nodes]]


def hold_out(chats: np.ndarray, size: int | None, spec: str) -> np.ndarray:
    """For each row, whether it is held out. `chats` has the key of each row's chat.

    Whole chats are taken in the order of their keys, up to `size` rows, and a chat that does not fit is passed over.
    The seed plays no part, so runs with different seeds are evaluated on the same rows.
    """
    wanted = min(len(chats) // _ROWS_PER_HELD_ROW, _MAX_DEFAULT_HELD_ROWS) if size is None else size
    require(
        wanted < len(chats),
        f"--eval-size {wanted} leaves none of the {len(chats)} usable rows of {spec} to train on. Lower it.",
    )
    _, chat_of_row, rows_per_chat = np.unique(chats, return_inverse=True, return_counts=True)
    is_chosen = np.zeros(len(rows_per_chat), bool)
    room = wanted
    for chat, row_count in enumerate(rows_per_chat):
        if not room:
            break
        if row_count <= room:
            is_chosen[chat] = True
            room -= row_count
    if room:
        warn(f"Holding out {wanted - room} rows, not {wanted}: rows that share a prompt or a chat stay on one side.")
    return is_chosen[chat_of_row]


def mask_shared_prefix(trained: Group, held: Group) -> Group:
    """A copy of `held` in which its common prefix with `trained`, a group of the training data, is not scored.

    A response that has no token left to score is left out, so the copy may have none.
    """
    responses: list[list[int]] = []
    for ids in held.responses:
        shared = max(shared_length(held.prompt + ids, trained.prompt + other) for other in trained.responses)
        flags_by_position = enumerate(trained_flags(ids), len(held.prompt))  # like `shared`, from the prompt's start
        flags = [flag and position >= shared for position, flag in flags_by_position]
        if any(flags):
            responses.append(Response(ids, flags))
    return Group(held.prompt, responses)
