"""Opens a checkpoint, or any other saved model, apart from the run that wrote it."""

import gc
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch.distributed.fsdp import fully_shard

from common import distributed, records
from common.data import Chat
from common.files import read_json
from common.hub import EXPORT_NOTE, ModelSource, export_of, is_checkpoint, run_of
from common.messages import require, say, warn
from common.model import Model, export_model, families, load_weights, self_check
from common.model.parallel import parallel
from common.model.weights.note import is_whole
from common.run import checkpoint, directory
from common.run.results import export_note


def export_checkpoints(*names: str | None) -> None:
    """Export each checkpoint among the names of a run's models, unless that is done. Every rank must call this.

    A reward's name may have its `model:` in front. Names of anything else are passed over.
    """
    for name in filter(None, names):
        name = name.removeprefix("model:")
        folder = Path(name).expanduser()
        if is_checkpoint(name) and distributed.from_rank_0(folder.is_dir):
            _export_once(folder)


def _export_once(folder: Path) -> None:
    export = export_of(folder)
    if distributed.from_rank_0(lambda: _is_current(export, folder)):
        return
    with ExitStack() as stack:
        if distributed.rank() == 0:  # the trials of a sweep may all name one checkpoint
            export.parent.mkdir(exist_ok=True)
            stack.enter_context(FileLock(export.with_name(f".{export.name}.lock")))
        if not distributed.from_rank_0(lambda: _is_current(export, folder)):
            say(f"Exporting {folder} to {export}, which later runs reuse.")
            Saved(str(folder)).export(export)
    gc.collect()  # a sharded model refers to itself, and its memory is needed for the run


def _is_current(export: Path, folder: Path) -> bool:
    """Whether `export` is of the checkpoint that is now in `folder`. A run that is resumed may write a step again."""
    return is_whole(export) and read_json(export / EXPORT_NOTE).get("checkpoint") == checkpoint.fingerprint(folder)


class Saved:
    """A saved model. A checkpoint is read in place, and `base` says where its run's starting model has moved to."""

    def __init__(self, name: str, base: str | None = None) -> None:
        path = Path(name).expanduser()
        self.checkpoint: Path | None = None
        self.config: dict[str, Any] = {}  # of the checkpoint's run
        if is_checkpoint(name) and path.is_dir():
            self.checkpoint = path
            self.config = records.read_config(run_of(path))
            problem = checkpoint.damage(path)
            require(not problem, f"{path} is damaged ({problem}). Use an earlier checkpoint.")
            self.source = _starting_model(self.config, base)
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
        template = _training_template(config, run_of(self.checkpoint))
        arguments = json.dumps(config["chat-arguments"]) if "chat-arguments" in config else config.get("template_args")
        scoring = config.get("chat-scoring", self.is_scorer)
        return Chat(self.source, template, arguments or "{}", scoring, complete=True)

    def build(self, dtype: torch.dtype, max_length: int, pack_tokens: int | None = None) -> Model:
        """The model without its weights, which `fill` loads."""
        names = ("lora_rank", "lora_alpha", "lora_experts", "freeze_router", "quantize")
        options = {name: self.config[name] for name in names if name in self.config}
        # A checkpoint is restored into the weights that are trainable, so they must be those that its run trained.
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
            if parameter.is_floating_point():  # as the codes of a quantised weight are not
                parameter.data = parameter.data.to(dtype)
        self_check(model)
        return model

    def export(self, out: Path) -> None:
        """Write the checkpoint as its run would have written model/. Every rank must call this."""
        assert self.checkpoint
        dtype = torch.bfloat16 if self.config["kernels"]["precision"] == "bf16" else torch.float32
        model = self.build(dtype, self.source.max_length(self.config.get("max_length")))
        chat = self.chat()
        mesh = distributed.device_mesh()
        whole = parallel.left_whole(model, cpu_offload=False)
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh, shard_placement_fn=parallel.even_cut(model, mesh), ignored_params=whole)
        note = export_note(self.config, self.source, {"step": checkpoint.step_of(self.checkpoint)})
        export_model(self.fill(model), chat, out, note | {"checkpoint": checkpoint.fingerprint(self.checkpoint)})


def _starting_model(config: dict[str, Any], moved_to: str | None) -> ModelSource:
    source = ModelSource(moved_to or config["model"], config.get("add_tokens", ()), config.get("image_args", "{}"))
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
