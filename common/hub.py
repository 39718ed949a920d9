"""Finds a model, on disk or on the Hub, and reads everything about it except the weights."""

import os
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from common import distributed, memory
from common.files import digest, file_digest, first_bytes, read_json
from common.messages import Stop, first_line, require

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
EXPORT_NOTE = "plaintune.json"  # in an exported model: how its inputs were rendered


@cache
def _digest(path: Path, changed_at: int) -> str:
    return file_digest(path)  # a sweep asks once for each trial


def weight_paths(folder: Path, name: str = _WEIGHTS[0]) -> list[Path]:
    """The file `name`, or the shards that its index lists. They may not exist."""
    index = folder / f"{name}.index.json"
    sharded = index.is_file() and not (folder / name).is_file()
    return [folder / file for file in (sorted(set(read_json(index)["weight_map"].values())) if sharded else [name])]


def name_and_revision(model: str) -> tuple[str, str | None]:
    """Of NAME@REVISION. A folder's name may hold an @ of its own."""
    name, _, revision = (model, "", "") if Path(model).expanduser().is_dir() else model.partition("@")
    return name, revision or None


class ModelSource:
    """A model's config and tokenizer, and where its weights are. Nothing in the model's folder is ever executed.

    NAME@REVISION pins a model on the Hub. As in transformers, a peft adapter applies to the weights beside it, or else
    to the model that it names.
    """

    @memory.no_garbage_collection()
    def __init__(self, name: str) -> None:
        import transformers

        transformers.logging.set_verbosity_error()  # what matters is checked and reported here
        self.name = name
        self._local = Path(name).expanduser().is_dir()
        self.folder = Path(name).expanduser() if self._local else self._download(_SMALL_FILES)
        for path in (path for pattern in _SMALL_FILES for path in self.folder.glob(pattern) if path.is_file()):
            first_bytes(path)  # refuses a Git LFS pointer
        adapter = read_json(self.folder / ADAPTER_CONFIG) if (self.folder / ADAPTER_CONFIG).is_file() else {}
        self._adapted, self._base = bool(adapter), None
        if adapter and not (self.folder / "config.json").is_file():
            self._base = self._base_of(adapter)
        require(
            self.file("config.json").is_file(),
            f"The model {name} has no config.json. Pass a whole model, such as the model/ folder of a finished run.",
        )
        try:
            config, tokenizer = (self.file(file).parent for file in ("config.json", "tokenizer_config.json"))
            self.config: Any = transformers.AutoConfig.from_pretrained(config, trust_remote_code=False)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                tokenizer, config=self.config, trust_remote_code=False
            )
        except Exception as error:
            cause = first_line(error)
            raise Stop(
                f"transformers {transformers.__version__} cannot read the config or tokenizer of {name}: {cause}\n"
                "Upgrade transformers, or choose another model. Code that ships with a model is never run."
            ) from None
        require(
            self.tokenizer("a b", add_special_tokens=False)["input_ids"],
            f"The model {name} has no tokenizer files. Save its tokenizer into the same folder.",
        )
        if adapter.get("task_type") == "SEQ_CLS":
            self.config.architectures, self.config.num_labels = ["PeftModelForSequenceClassification"], 1
        self.text_config: Any = self.config.get_text_config()
        quantised = (getattr(self.config, "quantization_config", None) or {}).get("quant_method")
        require(
            quantised in (None, "mxfp4"),
            f"The model {name} is quantised with {quantised}, which cannot be trained. Use its bf16 release.",
        )

    def file(self, name: str) -> Path:
        """One of the model's small files, which may not exist. An adapter's own goes before its base's."""
        return self._base.file(name) if self._base and not (self.folder / name).is_file() else self.folder / name

    def max_length(self, requested: int | None, default: int = 4096) -> int:
        """The token limit for a prompt plus one response: `requested` if the model's context allows it."""
        context = getattr(self.text_config, "max_position_embeddings", None)
        if requested is None:
            return min(default, context or default)
        require(
            not context or requested <= context,
            f"--max-length {requested} is past the context of {self.name}, which is {context} tokens. Lower it.",
        )
        return requested

    @property
    def note(self) -> dict[str, Any]:
        """What plaintune wrote beside this model, if it exported it."""
        return read_json(self.file(EXPORT_NOTE)) if self.file(EXPORT_NOTE).is_file() else {}

    @property
    def place(self) -> str:
        """A name that finds it from any folder."""
        return str(self.folder.resolve()) if self._local else self.name

    def reference(self, name: str | None, max_length: int) -> "ModelSource":
        """The model `name`, checked to read the same token ids as this one. Without a name, this one."""
        if name is None:
            return self
        other = ModelSource(name)
        other.max_length(max_length)
        require(
            other.tokenizer.get_vocab() == self.tokenizer.get_vocab(),
            f"{name} has another vocabulary than {self.name}. Choose a reference with the same tokenizer.",
        )
        return self if other.fingerprint == self.fingerprint else other

    @cached_property
    def weight_files(self) -> list[Path]:
        """Downloaded on first use."""
        return self._base.weight_files if self._base else self._files(_WEIGHTS)

    @cached_property
    def adapter_files(self) -> list[Path]:
        """The adapters to add to the weights, in order."""
        return (self._base.adapter_files if self._base else []) + (self._files(_ADAPTERS) if self._adapted else [])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the config's and the weights' contents. The ranks share the reading, so all must ask."""
        files = [self.file("config.json"), *self.weight_files]
        files += [file for path in self.adapter_files for file in (path, path.with_name(ADAPTER_CONFIG))]
        mine = files[distributed.rank() :: distributed.world()]
        return digest(distributed.interleave([_digest(path, path.stat().st_ctime_ns) for path in mine]))

    def _base_of(self, adapter: dict[str, Any]) -> "ModelSource":
        name = adapter.get("base_model_name_or_path")
        try:
            require(name and Path(name).resolve() != self.folder.resolve(), "It names no other model.")
            return ModelSource(f"{name}@{adapter['revision']}" if adapter.get("revision") else str(name))
        except Stop as error:
            raise Stop(
                f"{self.name} is an adapter, and its base model cannot be read. {error}\n"
                f"Correct base_model_name_or_path in {self.folder / ADAPTER_CONFIG}."
            ) from None

    def _files(self, kinds: tuple[str, ...]) -> list[Path]:
        """The files of the first kind that the model has, whole or in shards."""
        for kind in kinds:
            paths = weight_paths(self.folder, kind)
            if not self._local and not all(path.is_file() for path in paths):
                self._download([path.name for path in paths], revision=self.folder.name)
            if not any(path.is_file() for path in paths):
                continue
            for path in paths:
                require(path.is_file(), f"The model {self.name} lacks {path.name}. Download or copy it again.")
                first_bytes(path)
            return paths
        raise Stop(f"The model {self.name} lacks {' or '.join(kinds)}. Download or copy it again, with its weights.")

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        what = f"model {self.name} {digest(patterns, revision)}"
        return Path(distributed.once_on_each_node(what, lambda: self._from_the_hub(patterns, revision)))

    def _from_the_hub(self, patterns: list[str], revision: str | None) -> str:
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

        (
            enable_progress_bars if revision and os.environ.get("GROUP_RANK", "0") == "0" else disable_progress_bars
        )()  # weights only
        try:
            name, pinned = name_and_revision(self.name)
            folder = snapshot_download(
                name, revision=revision or pinned, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        except errors.GatedRepoError:
            raise Stop(
                f"The model {self.name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
            ) from None
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            raise Stop(
                f"The model {self.name} is not a folder here, and the Hub did not give it ({first_line(error)}). "
                "Check the name and the network; for a private or gated model, run `hf auth login`."
            ) from None
        return folder
