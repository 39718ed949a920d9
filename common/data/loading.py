"""From --data and --eval-data to the rows of a run. Every row that is not used is accounted for."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from common import distributed
from common.data import documents, report
from common.data.cache.encoder import RowSpec
from common.data.cache.mixture import Mixture
from common.data.cache.tokenised import Tokenised
from common.data.chat.chat import Chat
from common.data.filtering import Split, mask_trained_turns, separate, usable_split
from common.data.formats.columns import KNOWN_COLUMNS, parse_columns
from common.data.formats.images import PLACEHOLDER
from common.data.formats.masks import ignored
from common.data.groups import Group
from common.data.images.stand_ins import images_in
from common.data.readers.sources import find_source, refuse_test_files
from common.data.readers.values import column_key
from common.data.rows import Data, show_examples
from common.messages import Stop, require, say

_ALWAYS_TOKENISED = 1 << 16  # tokens: the least `most_tokens`, so runs whose limits are below it share one cache
_GOLD_ANSWER_COLUMNS = {"answer", "solution"}  # the standard names under which a reward looks for the right answer
_MAY_DROP = 0.01  # the share of the trained tokens that the default --max-length may drop


def load_data(
    chat: Chat,
    data: str | Sequence[str],
    eval_data: str | Sequence[str] | None,
    eval_size: int | None,
    max_length: int | None,
    columns: list[str],
    *,
    responses: int,
    reserve: int = 0,
    uses: Collection[str] = ("margin",),
    every_turn: bool = False,
    tools: Sequence[Any] = (),
    may_be_blank: bool = False,
    trains: bool = True,
    context: str | None = None,
) -> Data:
    """Read, tokenise, filter and split the data, and print the report.

    `responses` is 2 for pairs, 1 for demonstrations and 0 for prompts alone. `context` names a column that only a
    teacher is shown. A row is dropped, never cut, when its prompt, its longest response, its cell in that column and
    `reserve` more tokens exceed `max_length`, whose default follows the data. Only plain text is split instead. `uses`
    names the columns that the script reads itself, which are then kept out of the text. The report lists all other
    columns that go unused.

    With `every_turn`, a demonstration trains all its assistant turns and not just the last, which under some templates
    takes several responses. `tools` are schemas that every prompt shows. A prompt `may_be_blank` where an environment
    or an agent writes its own. If `trains` is false, `data` may be a test split.
    """
    if eval_data:
        require(not eval_size, "--eval-size holds rows out of --data, so it cannot go with --eval-data.")
    specs = _specs_by_role(data, eval_data, trains)
    used_columns = {column_key(name) for name in uses}
    if context:
        used_columns.add(column_key(context))
    # Without --max-length, the default may rise as far as the model's context window. If that is unknown, the 1
    # leaves `most_tokens` at `_ALWAYS_TOKENISED`.
    highest_max_length = chat.source.max_length(max_length, default=chat.source.context or 1)
    most_tokens = max(_ALWAYS_TOKENISED, highest_max_length)
    column_mapping = _column_mapping(columns, used_columns)
    row_spec = RowSpec(responses, column_mapping, every_turn, list(tools), may_be_blank, most_tokens)

    tables = {role: _tokenise(specs[role], role, chat, row_spec, used_columns) for role in specs}
    if responses == 1 and "train" in tables:
        _refuse_unselected_samples(tables["train"])
    needed = {role: _tokens_needed(tables[role], reserve, context, chat) for role in specs}
    max_length = max_length or _default_max_length(tables, needed, chat, most_tokens)
    splits = {role: usable_split(specs[role], tables[role], needed[role], max_length, used_columns) for role in specs}

    masked_eval_groups: dict[int, Group] = {}
    if splits.keys() == {"eval"}:  # --eval-only
        train = held = splits["eval"]
    else:
        train = splits["train" if trains else "any"]
        held = separate(train, splits.get("eval"), eval_size)
        if every_turn:
            masked_eval_groups = mask_trained_turns(train, held)

    train_rows = documents.rows_of(train, max_length, chat.bos_ids)
    eval_rows = train_rows if held is train else documents.rows_of(held, max_length, chat.bos_ids, masked_eval_groups)
    if held is not train:
        _print_reports("train" if trains else "data", train, sampled=not responses)
    if trains or eval_data:
        _print_reports("eval", held, sampled=not responses)
    _note_largest_image(chat, [train, held])
    show_examples(chat, train_rows, 1, limit=400)
    totals = {"train": report.combine(train.reports), "eval": report.combine(held.reports), "format": report.FORMAT}
    return Data(train_rows, eval_rows, totals, chat)


def _specs_by_role(
    data: str | Sequence[str], eval_data: str | Sequence[str] | None, trains: bool
) -> dict[str, list[str]]:
    """The values of --data and --eval-data, by the role that `find_source` reads them in."""
    specs = _as_list(data)
    require(specs, "--data needs a source: a file, a folder, a Hub data set or `demo`.")
    if data is eval_data and isinstance(data, list):  # --eval-only passes one list as both
        return {"eval": specs}
    by_role = {"train" if trains else "any": specs}
    if eval_data:
        by_role["eval"] = _as_list(eval_data)
    return by_role


def _as_list(specs: str | Sequence[str]) -> list[str]:
    return [specs] if isinstance(specs, str) else list(specs)


def _column_mapping(columns: list[str], used_columns: set[str]) -> dict[str, str]:
    """Parse --columns, and keep the columns that the script reads itself out of the text."""
    script_columns = sorted(used_columns - {"margin"})  # a margin is never text
    mapping = parse_columns([*columns, *(f"ignore={name}" for name in script_columns)])
    for standard_name, name in mapping.items():
        is_renamed = standard_name != name
        is_text_column = standard_name in KNOWN_COLUMNS - _GOLD_ANSWER_COLUMNS
        puts_script_column_in_text = name in script_columns and is_renamed and is_text_column
        require(
            not puts_script_column_in_text,
            f'--columns {standard_name}={name} puts "{name}" into the text, but the script takes that column for '
            "itself, as for --teacher-context. Leave the mapping out.",
        )
    return mapping


def _tokenise(specs: list[str], role: str, chat: Chat, row_spec: RowSpec, used_columns: Collection[str]) -> Mixture:
    """Tokenise each source or find it in the cache. All ranks must call this, because they compare their rows."""
    require(len(set(specs)) == len(specs), f"A source is given twice in {' '.join(specs)}. Use --data-weights.")
    if role == "train":
        refuse_test_files(specs)
    tables = []
    for spec in specs:
        table = Tokenised(find_source(spec, role, row_spec.responses), chat, row_spec)
        require(len(table.records), f"{spec} holds no rows. Check the file.")
        _refuse_ambiguous_fields(table, used_columns, trains=role != "any")
        _refuse_places_without_images(table)
        require(
            len(set(distributed.gather(table.fingerprint))) == 1,
            f"The ranks read different rows from {spec}. Give every node the same files, and leave them unchanged.",
        )
        tables.append(table)
    return Mixture(tables)


def _refuse_ambiguous_fields(table: Tokenised, used_columns: Collection[str], trains: bool) -> None:
    """Stop at a column or a message's field that could be read in two ways, or, in training, that may be a mask.

    A name is settled if --columns says what it means, or if the script or the chat template reads it.
    """
    mapping = table.row_spec.columns
    settled = {*used_columns, *mapping.values(), *ignored(mapping)}
    ambiguous = (table.ambiguities | table.possible_masks) if trains else table.ambiguities
    for name, (row, message) in ambiguous.items():
        is_message_field = message.startswith("the field")  # and not a column
        template_reads_it = is_message_field and table.chat.reads_field(name)
        require(template_reads_it or column_key(name) in settled, f"{table.where(row)}: {message}")


def _refuse_places_without_images(table: Tokenised) -> None:
    """In a source without any image, the placeholder is mere text, and a column named "image" means something else."""
    rows = np.flatnonzero(table.records["lacks_image"])
    if len(rows) and table.records["images"].any():
        raise Stop(
            f"{table.where(rows[0])}: the row has no image, but it has {PLACEHOLDER} in its prompt or a value under "
            '"image", as rows with images do. List its files under "images", or take that out.'
        )


def _note_largest_image(chat: Chat, splits: list[Split]) -> None:
    """Tell the model's source of the image with the most tokens, with which the checks at start-up run."""
    for split in splits:
        image_tokens = split.table.records["image_tokens"][split.kept]
        if not image_tokens.any():
            continue
        group = split.table.group(split.kept[image_tokens.argmax()])
        digests = [image.digest for ids in (group.prompt, *group.responses) for image in images_in(ids)]
        candidates = filter(None, [chat.source.largest_image, *digests])
        chat.source.largest_image = max(candidates, key=lambda digest: chat.images.expansion(digest).tokens)


def _refuse_unselected_samples(table: Mixture) -> None:
    """Stop if a prompt has samples with different scores, of which the worse are hardly meant to be trained."""
    rows = np.flatnonzero((table.records["dropped"] == 0) & np.isfinite(table.records["sample_score"]))
    scores = table.records["sample_score"][rows]
    _, first_of_prompt, prompt = np.unique(table.records["prompt_hash"][rows], return_index=True, return_inverse=True)
    differing_rows = rows[scores != scores[first_of_prompt][prompt]]
    if len(differing_rows):
        raise Stop(
            f"{table.where(differing_rows[0])}: this prompt has several samples with different scores, and the worst "
            "would be trained like the best. Choose among them with `python -m sweeps.select`. To train on all of "
            "them, pass --columns ignore=score."
        )


def _tokens_needed(table: Mixture, reserve: int, context: str | None, chat: Chat) -> np.ndarray:
    """For each row, the least --max-length that keeps it. `context` names a column that only a teacher is shown."""
    needed = table.records["longest"].astype(np.int64) + reserve
    if context:
        needed += table.context_lengths(context)
    elif not reserve:
        shortest_piece = len(chat.bos_ids) + 2  # its prompt ends with the token before it, and it trains one token
        needed[table.records["is_document"] & (needed > shortest_piece)] = shortest_piece
    return needed


def _default_max_length(tables: dict[str, Mixture], needed: dict[str, np.ndarray], chat: Chat, most_tokens: int) -> int:
    """The usual --max-length, raised until it drops hardly any trained tokens and no row of --eval-data.

    The result stays within the model's context window. `tables` and `needed` are by role.
    """
    usual = chat.source.max_length(None)
    ceiling = chat.source.context or most_tokens
    enough = 0  # the least --max-length that keeps the wanted share under every role
    for role, table in tables.items():
        share_to_keep = (1 - _MAY_DROP) if role == "train" else 1
        enough = max(enough, _length_that_keeps(share_to_keep, table, needed[role], ceiling))
    if enough <= usual:
        return usual
    max_length = min(ceiling, 1024 * math.ceil(enough / 1024))  # rounded up to a multiple of 1,024
    say(f"--max-length is {max_length:,}, to keep the long rows. Pass a lower one to drop them and save memory.")
    return max_length


def _length_that_keeps(share: float, table: Mixture, needed: np.ndarray, ceiling: int) -> int:
    """The least --max-length that keeps this share of the trained tokens, among the rows that fit in `ceiling`."""
    fits = (table.records["dropped"] == 0) & (needed <= ceiling)
    if not fits.any():
        return 0
    trained_per_response = table.lengths[fits, 1:]
    trained_tokens = np.maximum(trained_per_response.sum(1), 1)  # a row that is only a prompt counts once
    return int(np.quantile(needed[fits], share, weights=trained_tokens, method="inverted_cdf"))


def _print_reports(name: str, split: Split, sampled: bool) -> None:
    descriptions = [report.describe(name, source_report, sampled) for source_report in split.reports]
    say("\n".join(dict.fromkeys(descriptions)))  # each source without rows says "none", which is printed once
