"""Opens any model: a folder, a name on the Hub, an adapter, a checkpoint or a run directory."""

import json
from pathlib import Path
from typing import Any

import torch

from common import records
from common.data import Chat
from common.hub import ModelSource
from common.messages import require, warn
from common.model import Model, families, load_weights, self_check
from common.run import checkpoint, directory


class Saved:
    """`chat` renders as in its training. For a checkpoint, `base` is where its run's starting model has moved to."""

    def __init__(self, name: str, base: str | None = None) -> None:
        path = Path(name).expanduser()
        self.checkpoint = (
            path if path.name.startswith("step-") and path.resolve().parent.name == "checkpoints" else None
        )
        self.config: dict[str, Any] = {}
        if not self.checkpoint:
            self.source = ModelSource(str(path / "model") if (path / "data_report.json").is_file() else name)
            return
        self.config = config = records.read_config(path.resolve().parent.parent)
        problem = checkpoint.damage(path)
        require(not problem, f"{path} is damaged ({problem}). Use an earlier checkpoint.")
        self.source = ModelSource(base or config["model"], config.get("add_tokens", ()))
        require(
            self.source.fingerprint == config["inputs"]["model"],
            f"{self.source.name} is not the model that this run started from. Pass that to sweeps.export as --model.",
        )

    @property
    def is_scorer(self) -> bool:
        return self.config["kernels"]["head"] == "score" if self.checkpoint else families.is_classifier(self.source)

    def chat(self) -> Chat:
        if not self.checkpoint:
            return Chat(self.source, scoring=self.is_scorer)
        config, copy = self.config, self.checkpoint.resolve().parent.parent / directory.TEMPLATE
        template = str(copy) if copy.is_file() else "none"
        if "chat-scoring" not in config and (template := config.get("chat_template", "auto")) not in ("auto", "none"):
            warn(
                f"This run kept no copy of its template, so {template} is used as it is now. Check that it is the same."
            )
        arguments = json.dumps(config["chat-arguments"]) if "chat-arguments" in config else config.get("template_args")
        return Chat(self.source, template, arguments or "{}", config.get("chat-scoring", self.is_scorer), complete=True)

    def build(self, dtype: torch.dtype, max_length: int, pack_tokens: int | None = None) -> Model:
        names = ("lora_rank", "lora_alpha", "lora_experts", "freeze_router")
        options = {name: self.config[name] for name in names if name in self.config}
        options |= {"head": "score" if self.is_scorer else "lm", "trainable": bool(self.checkpoint)}
        return Model(self.source, dtype, max_length=max_length, pack_tokens=pack_tokens, **options)

    def fill(self, model: Model) -> Model:
        load_weights(model)
        checkpoint.restore(self.checkpoint, model)
        return model

    def frozen(self, dtype: torch.dtype, max_length: int, pack_tokens: int | None) -> Model:
        """Whole on this rank, in the compute precision, and checked."""
        model = self.fill(self.build(dtype, max_length, pack_tokens)).requires_grad_(False)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        self_check(model)
        return model
