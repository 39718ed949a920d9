"""Scores completions with the sources that --reward names: `math`, Python functions, and reward models."""

import asyncio
import copy
import importlib.util
import inspect
import math
import numbers
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from common import distributed, memory
from common.data import Group, Rows
from common.data.chat import Chat
from common.data.readers import column_key
from common.data.shapes import Unusable
from common.hub import ModelSource
from common.messages import Stop, require, shorten, warn
from common.model import Model, families
from common.model.selfcheck import self_check
from common.model.weights import load_weights
from common.rollouts.math_reward import MathReward, gold_answer

_ALWAYS = ("prompts", "completions", "completion_ids")
_EVENT_LOOP = asyncio.Runner()  # one for the whole run, as async clients expect
_TRAINER_HOOKS = ("trainer_state", "log_metric", "log_extra")  # TRL passes these too


class Rewards:
    """Making one checks every source against the data. Reward models get their weights in `load_models`.

    Unless they are `needed` there may be none, and then no completion has a reward.
    """

    def __init__(
        self, specs: list[str], weights: list[float], chat: Chat, data: list[Rows], steps: int = 0, needed: bool = True
    ) -> None:
        require(specs or not needed, "--reward needs a value: math, FILE.py:FUNCTION or model:NAME_OR_DIR.")
        require(
            len(weights) in (0, len(specs)) and all(map(math.isfinite, weights)) and (any(weights) or not weights),
            f"--reward-weights needs one finite number for each of the {len(specs)} rewards, not all 0, "
            f"but got {weights}.",
        )
        self._chat, self._weights = chat, torch.tensor(weights or [1.0] * len(specs), dtype=torch.float64)
        self._columns = _column_names(data, needs_gold=specs == ["math"])
        self._sources = [
            _Model(spec) if spec.startswith("model:") else _Function(spec, self._columns, steps) for spec in specs
        ]
        names = [source.name for source in self._sources]
        self.names = [
            name if names.count(name) == 1 else f"{name}_{names[: i + 1].count(name)}" for i, name in enumerate(names)
        ]
        self.files = [source.path for source in self._sources if isinstance(source, _Function) and source.path]
        self.fingerprints = {s.spec: s.source.fingerprint for s in self._sources if isinstance(s, _Model)}
        self._warned = not specs

    def load_models(self, dtype: torch.dtype, pack_tokens: int | None = None) -> None:
        for source in self._sources:
            if isinstance(source, _Model):
                source.load(dtype, pack_tokens)

    @memory.phase("scoring")
    def score(
        self, data: Rows, rows: list[int], completions: list[list[list[int]]], step: int
    ) -> tuple[Tensor, Tensor]:
        """The weighted total, (P, G), and each source's value, (P, G, sources). NaN stands for "does not apply".

        All ranks pass the same arguments and get the same result. Each scores some of the groups.
        """
        mine = list(zip(rows, completions, strict=True))[distributed.rank() :: distributed.world()]
        batch: dict[str, list[Any]] = {name: [] for name in (*self._columns, *_ALWAYS)}
        for row, group in mine:
            prompt, columns = data.prompt(row), data.columns(row)
            for ids in group:
                text = self._chat.decode(ids[:-1] if ids[-1] in self._chat.stop_ids else ids)
                completion = text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
                given = columns | {"prompts": prompt, "completions": completion, "completion_ids": ids}
                for name, values in batch.items():
                    values.append(given.get(name))
        places = [data.where(row) for row, _ in mine]
        size = len(completions[0])
        by_source = torch.zeros(len(rows), size, len(self._sources), dtype=torch.float64)
        for index, source in enumerate(self._sources):
            by_source[..., index] = source.score(batch, places, size, step)
        total = (by_source * self._weights).nansum(-1).masked_fill(by_source.isnan().all(-1), torch.nan)
        if total.isnan().any() and not self._warned:
            self._warned = True
            where = data.where(rows[int(total.isnan().any(-1).int().argmax())])
            warn(
                f"No reward applied to a completion of {where}. Such completions get no advantage; see train/unscored."
            )
        return total, by_source


def _column_names(splits: list[Rows], needs_gold: bool) -> list[str]:
    names: dict[str, None] = {}
    for split in splits:
        for row in range(len(split)):
            columns = split.columns(row)
            names |= dict.fromkeys(columns)
            if needs_gold and gold_answer(*(_by_key(columns).get(name) for name in ("answer", "solution"))) is None:
                raise Stop(
                    f'{split.where(row)}: --reward math needs a value in "answer" or "solution" (found: '
                    f"{', '.join(columns) or 'only the prompt'}). Fill it in, or pass --columns answer=YOUR_COLUMN."
                )
    for name in set(names).intersection(_ALWAYS):
        raise Stop(f'The data has a column "{name}", but reward functions get their input under that name. Rename it.')
    return list(names)


def _by_key(columns: dict[str, Any]) -> dict[str, Any]:
    return {column_key(name): value for name, value in columns.items()}


class _Function:
    def __init__(self, spec: str, columns: list[str], max_steps: int) -> None:
        self.spec, self._max_steps = spec, max_steps
        self.path: Path | None = None
        self._function: Callable[..., Any]
        if spec == "math":
            require(
                {"answer", "solution"} & _by_key(dict.fromkeys(columns)).keys(),
                f'--reward math needs a column "answer" or "solution" (found: {", ".join(columns)}). Use --columns.',
            )
            self.name, self._math, self._function = "math", MathReward(), self._check_maths
            self._accepted: list[str] = [*columns, "completions"]
            return
        file, _, self.name = spec.rpartition(":")
        require(file and self.name, f"--reward {spec} is none of: math, FILE.py:FUNCTION, model:NAME_OR_DIR.")
        self.path = Path(file).expanduser()
        self._function = _import(self.path, self.name)
        parameters = inspect.signature(self._function).parameters.values()
        named = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        available = [*_ALWAYS, *columns, *(hook for hook in _TRAINER_HOOKS if hook.encode() in self.path.read_bytes())]
        for parameter in parameters:
            require(
                parameter.name not in named or parameter.name in available or parameter.default is not parameter.empty,
                f'--reward {spec} takes "{parameter.name}", which the data does not have (available: '
                f"{', '.join(available)}). Rename the argument or the column.",
            )
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._accepted = [name for name in available if takes_all or name in named]
        if {"log_metric", "log_extra"} & set(self._accepted):
            warn(f"What {spec} passes to log_metric or log_extra is not stored. Add it as a --reward of weight 0.")

    def score(self, batch: dict[str, list[Any]], places: list[str], size: int, step: int) -> Tensor:
        values = self._checked(batch, places, size, step) if places else []
        groups = distributed.interleave([values[start : start + size] for start in range(0, len(values), size)])
        return torch.tensor(groups, dtype=torch.float64)

    def _check_maths(self, **given: Any) -> list[float | None]:
        before = self._math.timeouts
        values = self._math(**_by_key(given))
        if late := self._math.timeouts - before:
            print(f"warning: {late} answer(s) took too long to check, and count as wrong.", file=sys.stderr)
        return values

    def _call(self, batch: dict[str, list[Any]], step: int) -> Any:
        state = SimpleNamespace(global_step=max(0, step - 1), max_steps=self._max_steps)
        hooks = {"trainer_state": state, "log_metric": lambda *_, **__: None, "log_extra": lambda *_, **__: None}
        result = self._function(
            **{name: copy.deepcopy(batch[name]) if name in batch else hooks[name] for name in self._accepted}
        )
        return _EVENT_LOOP.run(result) if inspect.iscoroutine(result) else result

    def _checked(self, batch: dict[str, list[Any]], places: list[str], size: int, step: int) -> list[float]:
        who = f"{f'Step {step}' if step else 'Evaluation'}: the reward {self.spec}"
        try:
            result = self._call(batch, step)
        except (Exception, SystemExit) as error:
            frames = [
                frame
                for frame in traceback.extract_tb(error.__traceback__)
                if self.path and Path(frame.filename).name == self.path.name
            ]
            line = f" at line {frames[-1].lineno}" if frames else ""
            where = self._first_failing(batch, places, size, step)
            raise Stop(
                f"{who} raised {type(error).__name__}{line} for {where}: {error}\nCorrect the function or the row."
            ) from None
        values = result.tolist() if hasattr(result, "tolist") else result
        count = len(batch["completions"])
        if not isinstance(values, list | tuple) or len(values) != count:
            got = f"{len(values)} values" if isinstance(values, list | tuple) else shorten(repr(result), 60)
            raise Stop(
                f"{who} returned {got} for {count} completions, starting at {places[0]}. Return a list with one each."
            )
        values = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
        for index, value in enumerate(values):
            if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
                raise Stop(
                    f"{who} returned {shorten(repr(value), 60)} for {places[index // size]}. Return a finite number, "
                    f"or None where it does not apply. The completion was {shorten(repr(batch['completions'][index]))}"
                )
        return [math.nan if value is None else float(value) for value in values]

    def _first_failing(self, batch: dict[str, list[Any]], places: list[str], size: int, step: int) -> str:
        for index, place in enumerate(places):
            try:
                self._call({name: values[index * size : (index + 1) * size] for name, values in batch.items()}, step)
            except (Exception, SystemExit):
                return place
        return f"the batch that starts at {places[0]}"


def _import(path: Path, name: str) -> Callable[..., Any]:
    key = f"plaintune_reward_{abs(hash(path.resolve()))}"
    spec = importlib.util.spec_from_file_location(key, path)
    if not path.is_file() or not spec or not spec.loader:
        raise Stop(f"--reward {path}:{name}: there is no Python file {path}. Check the path.")
    if key not in sys.modules:
        sys.path.append(str(path.resolve().parent))  # so that it can import its neighbours
        sys.modules[key] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[key])
        except Exception as error:
            del sys.modules[key]
            raise Stop(
                f"--reward {path}:{name}: importing it raised {type(error).__name__}: {error}. Correct the file."
            ) from None
    module = sys.modules[key]
    functions = [
        found for found, value in vars(module).items() if inspect.isfunction(value) and value.__module__ == key
    ]
    require(
        callable(getattr(module, name, None)),
        f"--reward {path}:{name}: the file has no function {name} (found: {', '.join(functions) or 'none'}).",
    )
    return getattr(module, name)


class _Model:
    """A reward model, whole on every rank. It reads the completion as text, through its own tokenizer and template."""

    def __init__(self, spec: str) -> None:
        self.spec, self.name = spec, "model"
        self.source = ModelSource(spec.removeprefix("model:"))
        require(
            families.is_classifier(self.source),
            f"--reward {spec} is not a reward model. Pass the model/ that reward.py wrote.",
        )
        self._chat, self._context = Chat.as_trained(self.source), self.source.max_length(None, default=2**31)

    def load(self, dtype: torch.dtype, pack_tokens: int | None) -> None:
        self._model = Model(
            self.source, dtype, max_length=self._context, head="score", pack_tokens=pack_tokens, trainable=False
        )
        load_weights(self._model)
        self_check(self._model)

    @torch.no_grad()
    def score(self, batch: dict[str, list[Any]], places: list[str], size: int, step: int) -> Tensor:
        require(hasattr(self, "_model"), "Call `load_models` on the rewards before `score`.")
        mine = []
        for index, place in enumerate(places):
            try:
                prompt, responses, _ = self._chat.encode(
                    batch["prompts"][index * size], batch["completions"][index * size :][:size]
                )
            except Unusable as reason:
                raise Stop(
                    f"--reward {self.spec} cannot read {place}: {reason}. Use a reward model that can."
                ) from None
            require(
                len(prompt) + max(map(len, responses)) <= self._context,
                f"--reward {self.spec} reads {self._context} tokens, fewer than a rollout of {place}. "
                "Lower --max-length.",
            )
            mine.append(Group(prompt, responses))
        groups = distributed.interleave(mine)
        scores = torch.zeros(len(groups) * size, device=distributed.device())
        for pack in self._model.packs(groups, split=True):
            scores[pack.responses] = self._model(pack)
        scores = distributed.sum_over_ranks(scores)
        require(
            scores.isfinite().all(), f"Step {step}: --reward {self.spec} gave a non-finite score. Try --precision fp32."
        )
        return scores.double().view(-1, size)
