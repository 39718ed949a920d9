"""Reward functions as a TRL user would write them."""

import json
import multiprocessing
import os
import random
import signal
import time

CALLS = []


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


def noisy_with_a_child(completions, log_metric, log_extra, **kwargs):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    child.start()
    child.terminate()
    child.join()
    log_metric("completions", 4)
    log_extra("size", list(map(len, completions)))
    return [random.random() for _ in completions]


def flaky(completion_ids, flat, **kwargs):
    """On rank $FLAKY_RANK, the calls that $FLAKY_CALLS lists do what $FLAKY says."""
    CALLS.append(1)
    if os.environ.get("RANK", "0") == os.environ.get("FLAKY_RANK") and len(CALLS) in json.loads(
        os.environ["FLAKY_CALLS"]
    ):
        if os.environ["FLAKY"] == "signal":  # as when it has also ended the processes that grade
            signal.raise_signal(signal.SIGTERM)
            return [0.0] * len(flat)
        time.sleep(600 * (os.environ["FLAKY"] == "hang"))
        raise ConnectionError("no judge")
    return by_tokens(completion_ids, flat)
