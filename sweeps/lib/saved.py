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
    """A saved model. For a checkpoint, `base` says where its run's starting model has moved to."""

    def __init__(self, name: str, base: str | None = None) -> None:
        path = Path(name).expanduser()
        self.checkpoint: Path | None = None
        self.config: dict[str, Any] = {}  # of the checkpoint's run
        if path.name.startswith("step-") and path.resolve().parent.name == "checkpoints":
            self.checkpoint = path
            self.config = records.read_config(_run_directory(path))
            problem = checkpoint.damage(path)
            require(not problem, f"{path} is damaged ({problem}). Use an earlier checkpoint.")
            self.source = _starting_model(self.config, base)
        elif (path / "data_report.json").is_file():  # a run directory
            self.source = ModelSource(str(path / "model"))
        else:
            self.source = ModelSource(name)

    @property
    def is_scorer(self) -> bool:
        if self.checkpoint:
            return self.config["kernels"]["head"] == "score"
        return families.is_classifier(self.source)

    def chat(self) -> Chat:
        """A `Chat` that renders as the model's training did."""
        if not self.checkpoint:
            return Chat(self.source, scoring=self.is_scorer)
        config = self.config
        template = _training_template(config, _run_directory(self.checkpoint))
        arguments = json.dumps(config["chat-arguments"]) if "chat-arguments" in config else config.get("template_args")
        scoring = config.get("chat-scoring", self.is_scorer)
        return Chat(self.source, template, arguments or "{}", scoring, complete=True)

    def build(self, dtype: torch.dtype, max_length: int, pack_tokens: int | None = None) -> Model:
        """The model without its weights, which `fill` loads."""
        names = ("lora_rank", "lora_alpha", "lora_experts", "freeze_router")
        options = {name: self.config[name] for name in names if name in self.config}
        options |= {"head": "score" if self.is_scorer else "lm", "trainable": bool(self.checkpoint)}
        return Model(self.source, dtype, max_length=max_length, pack_tokens=pack_tokens, **options)

    def fill(self, model: Model) -> Model:
        load_weights(model)
        checkpoint.restore(self.checkpoint, model)
        return model

    def frozen(self, dtype: torch.dtype, max_length: int, pack_tokens: int | None) -> Model:
        """The model for inference: unsharded on this rank, in the compute precision, and self-checked."""
        model = self.fill(self.build(dtype, max_length, pack_tokens))
        model.requires_grad_(False)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        self_check(model)
        return model


def _run_directory(checkpoint_folder: Path) -> Path:
    return checkpoint_folder.resolve().parent.parent


def _starting_model(config: dict[str, Any], moved_to: str | None) -> ModelSource:
    source = ModelSource(moved_to or config["model"], config.get("add_tokens", ()))
    source.trained_ids = config.get("trained-token-rows", source.trained_ids)
    require(
        source.fingerprint == config["inputs"]["model"],
        f"{source.name} is not the model that this run started from. Pass that to sweeps.export as --model.",
    )
    return source


def _training_template(config: dict[str, Any], run_directory: Path) -> str:
    """The value of --chat-template that gives the template with which the run trained."""
    if "chat-scoring" in config:  # such a run keeps a copy of its template, if it has one
        copy = run_directory / directory.TEMPLATE
        return str(copy) if copy.is_file() else "none"
    template = config.get("chat_template", "auto")
    if template not in ("auto", "none"):
        warn(f"This run kept no copy of its template, so {template} is used as it is now. Check that it is the same.")
    return template
