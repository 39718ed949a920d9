"""Reward functions as a TRL user would write them."""

import json
import os


def by_tokens(completion_ids, flat, **kwargs):
    return [0.7 if is_flat else sum(ids) % 7 / 7 for ids, is_flat in zip(completion_ids, flat, strict=True)]


def low_ids(completion_ids, **kwargs):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def constant(completions):
    return [0.0] * len(completions)


def sparse(completion_ids, **kwargs):
    return [float(sum(ids) % 23 == 0) for ids in completion_ids]


async def only_flat(flat, trainer_state):
    return [trainer_state.global_step + 1 if is_flat else None for is_flat in flat]


def spy(**kwargs):
    with open(os.environ["SPY_FILE"], "a") as file:
        print(json.dumps({name: values for name, values in kwargs.items() if isinstance(values, list)}), file=file)
    return low_ids(**kwargs)


def raises(number, **kwargs):
    return [1 / (value - 2) for value in number]


def too_few(completions, **kwargs):
    return [0.0] * (len(completions) - 1)


def not_finite(number, **kwargs):
    return [float("nan") if value == 2 else 1.0 for value in number]


def needs_more(completions, difficulty):
    return [0.0] * len(completions)
