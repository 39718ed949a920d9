"""The objectives again, written apart from the product: plain transformers, eager attention, one sequence at a time."""

import math
import random

import tiny
import torch
import transformers

from common.data.order import Order


def load(folder, score=False, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = transformers.AutoModelForSequenceClassification if score else tiny.auto_class(config)
    options = dict(dtype=torch.float32, attn_implementation="eager", experts_implementation="eager") | options
    return kind.from_pretrained(folder, **options).eval()


def prompt_ids(tokenizer, prompt):
    return tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)["input_ids"]


def encode(tokenizer, prompt, response):
    opening = prompt_ids(tokenizer, prompt)
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    whole = tokenizer.apply_chat_template(turns)["input_ids"]
    assert whole[: len(opening)] == opening
    return opening, whole[len(opening) :]


def token_logps(model, prompt, response, temperature=1.0):
    logits = model(input_ids=torch.tensor([prompt + response]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)[range(len(response)), response]


def train(model, rows, batch_loss, /, *, batch_size, max_steps, lr, updates_per_step=1, minibatches=1, seed=0, **_):
    """Constant learning rate, clipping at 1. Returns each step's first-pass loss, and each update's gradients."""
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(parameters.values(), lr, weight_decay=0.0)
    order, losses, gradients = Order(len(rows), batch_size, seed), [], []
    for step in range(1, max_steps + 1):
        batches, own = [order.rows(step)], []
        if minibatches > 1:
            with torch.no_grad():
                batch_loss(batches[0], step, 0)  # which notes the old log-probs
            batches = [
                [sorted(batches[0])[at] for at in hand] for hand in order.deal(step, len(batches[0]), minibatches)
            ]
        for update, batch in enumerate(batches * updates_per_step):
            optimizer.zero_grad()
            loss = batch_loss(batch, step, update)
            loss.backward()
            own.append(loss.item())
            gradients.append({name: p.grad.clone() for name, p in parameters.items() if p.grad is not None})
            if torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0):
                optimizer.step()
        losses.append(sum(own[: len(batches)]) / len(batches))
    return losses, gradients


def dpo(
    policy, ref, tokenizer, rows, beta=0.1, loss="sigmoid", label_smoothing=0, average_logps=False, sft_weight=0, **run
):
    def pair_loss(row):
        ratios, likelihoods = [], []
        for side in ("chosen", "rejected"):
            ids = encode(tokenizer, row["prompt"], row[side])
            reduce = torch.mean if average_logps else torch.sum
            likelihoods.append(reduce(token_logps(policy, *ids)))
            ratios.append(likelihoods[-1] - reduce(token_logps(ref, *ids)).detach())
        gap = ratios[0] - ratios[1]
        win = torch.sigmoid(beta * gap)
        value = {
            "sigmoid": -(1 - label_smoothing) * win.log() - label_smoothing * (1 - win).log(),
            "ipo": (gap - 0.5 / beta) ** 2,
            "hinge": (1 - beta * gap).clamp(min=0),
        }[loss]
        return value - sft_weight * likelihoods[0]

    return train(policy, rows, lambda batch, *_: sum(pair_loss(rows[i]) for i in batch) / len(batch), **run)


def sft(model, tokenizer, rows, /, **run):
    def batch_loss(batch, *_):
        return -torch.cat(
            [token_logps(model, *encode(tokenizer, rows[i]["prompt"], rows[i]["chosen"])) for i in batch]
        ).mean()

    return train(model, rows, batch_loss, **run)


def score(model, tokenizer, prompt, response):
    ids = torch.tensor([sum(encode(tokenizer, prompt, response), [])])
    return model.score(model.base_model(input_ids=ids).last_hidden_state[0, -1])[0]


def reward(model, tokenizer, rows, /, center_weight=0, **run):
    def pair_loss(row):
        chosen, rejected = (score(model, tokenizer, row["prompt"], row[side]) for side in ("chosen", "rejected"))
        return -torch.sigmoid(chosen - rejected - row.get("margin", 0)).log() + center_weight * (chosen + rejected) ** 2

    return train(model, rows, lambda batch, *_: sum(pair_loss(rows[i]) for i in batch) / len(batch), **run)


def fixed_completion(seed, limit):
    """Some end their turn, and some run into the limit."""
    generator = random.Random(str(tuple(seed)))
    return ([generator.randrange(3, 330) for _ in range(generator.randint(1, limit + 2))] + [1])[:limit]


def sampler_error(ids, shift):
    return shift * torch.tensor([math.sin(token) for token in ids])


def token_reward(ids, flat):
    return 0.7 if flat else sum(ids) % 7 / 7


def grpo(
    policy, ref, tokenizer, rows, *, group_size, max_new_tokens, loss="dapo", advantage="standardised", shift=0, **run
):
    low, high, temperature = run.get("clip_low", 0.2), run.get("clip_high", 0.2), run.get("temperature", 1.0)
    old = {}

    def batch_loss(batch, step, update):
        terms, tokens = [], 0
        for row in batch:
            prompt = prompt_ids(tokenizer, rows[row]["prompt"])
            group = [fixed_completion((0, step, row, sample), max_new_tokens) for sample in range(group_size)]
            rewards = torch.tensor([token_reward(ids, rows[row]["flat"]) for ids in group], dtype=torch.float64)
            for sample, ids in enumerate(group):
                if run.get("mask_truncated") and ids[-1] != 1:
                    continue
                if sampler_error(ids, shift).abs().exp().mean() > run.get("drop_gap_above", math.inf):
                    continue
                baseline = (
                    (rewards.sum() - rewards[sample]) / (group_size - 1)
                    if advantage == "leave_one_out"
                    else rewards.mean()
                )
                a = float(rewards[sample] - baseline) / (
                    float(rewards.std()) + 1e-4 if advantage == "standardised" else 1
                )
                logp = token_logps(policy, prompt, ids, temperature)
                log_ratio = logp - old.setdefault((step, row, sample), logp.detach())
                ratio = (log_ratio.mean() if loss == "gspo" else log_ratio).exp()
                if loss == "cispo":
                    term = -ratio.clamp(1 - low, 1 + high).detach() * a * logp
                else:
                    term = -torch.minimum(ratio * a, ratio.clamp(1 - low, 1 + high) * a).expand(len(ids))
                mismatch = -sampler_error(ids, shift)
                if run.get("importance_cap"):
                    term = term * mismatch.exp().clamp(max=run["importance_cap"])
                if not run.get("mask_ratio_below", 0) <= mismatch.mean().exp() <= run.get("mask_ratio_above", 9):
                    term = term * 0
                term = term * (not rows[row]["flat"])  # the mean of equal rewards may be rounded
                if run.get("kl_coef"):
                    inverse = (token_logps(ref, prompt, ids, temperature).detach() - logp).exp()
                    term = term + run["kl_coef"] * (inverse - inverse.log() - 1)
                terms.append(term.mean() if loss in ("grpo", "gspo") else term.sum())
                tokens += len(ids)
        sequences = len(batch) * group_size
        return sum(terms) / {"grpo": sequences, "gspo": sequences, "dr_grpo": sequences * max_new_tokens}.get(
            loss, tokens
        )

    return train(policy, rows, batch_loss, **run)


def assert_same_gradients(actual, expected, tolerance=1e-4):
    """Each parameter's gradient, relative to its own size, or to the typical size where its own is only rounding."""
    if not any(grad.any() for grad in expected.values()):
        assert not any(grad.any() for grad in actual.values())
        return
    typical = torch.stack([grad.norm() for grad in expected.values() if grad.any()]).median()
    assert expected.keys() <= actual.keys()
    for name, grad in actual.items():
        wanted = expected.get(name, torch.zeros_like(grad))
        error = (grad - wanted).norm() / max(wanted.norm(), 0.1 * typical)
        assert error <= tolerance, f"{name} is off by {error:.2g}"


def assert_matches(result, expected):
    losses, gradients = expected
    torch.testing.assert_close(result.series("train/loss"), losses, rtol=1e-4, atol=1e-5)
    for actual, wanted in zip(result.gradients, gradients, strict=True):
        assert_same_gradients(actual, wanted)
