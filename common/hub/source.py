"""A model's config and tokenizer, and where its weights are."""

from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from common import distributed, memory
from common.files import digest, file_digest, read_json
from common.files.text import first_bytes
from common.hub.download import Snapshot
from common.messages import Stop, first_line, require, say

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
EXPORT_NOTE = "plaintune.json"  # in an exported model: how its inputs were rendered
PLACES = ("reference", "base")  # the models that it names
LOCAL = "(a local model)"  # in place of a path, which is in the `places_file`
NOTE_MARK = "has_plaintune_note"  # in its tokenizer's config, which every cache has
PROCESSORS = [f"{name}_config.json" for name in ("preprocessor", "processor", "video_preprocessor")]
_SMALL_FILES = [
    *("config.json", ADAPTER_CONFIG, EXPORT_NOTE, *PROCESSORS, "chat_template.jinja", "chat_template.json"),
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "spm.model", "tiktoken.model"),
    "sentencepiece.bpe.model",
    "generation_config.json",  # last, so that a cache which knows of it has all the others
]
_MISTRALS = ("mistral", "ministral", "mixtral", "pixtral", "voxtral")


@cache
def _digest(path: Path, changed_at: int) -> str:
    return file_digest(path)  # a sweep asks once for each trial


def weight_paths(folder: Path, name: str = _WEIGHTS[0]) -> list[Path]:
    """The file `name`, or the shards that its index lists. They may not exist."""
    index = folder / f"{name}.index.json"
    sharded = index.is_file() and not (folder / name).is_file()
    return [folder / file for file in (sorted(set(read_json(index)["weight_map"].values())) if sharded else [name])]


def places_file(export: Path) -> Path:
    """Beside an export, so that it is not uploaded with it."""
    return export.with_name(f".{export.name}.places.json")


class ModelSource:
    """Nothing in the model's folder is ever executed.

    NAME@REVISION pins a model on the Hub. As in transformers, a peft adapter applies to the weights beside it, or else
    to the model that it names.
    """

    @memory.no_garbage_collection()
    def __init__(self, name: str, add_tokens: Sequence[str] = ()) -> None:
        import transformers

        transformers.logging.set_verbosity_error()  # what matters is checked and reported here
        self.name = name
        self._snapshot = None if Path(name).expanduser().is_dir() else Snapshot(name)
        self.folder = self._snapshot.folder if self._snapshot else Path(name).expanduser()
        if self._snapshot:
            self._snapshot.fetch(_SMALL_FILES)
        for path in filter(Path.is_file, map(self.folder.joinpath, _SMALL_FILES)):
            first_bytes(path)  # refuses a Git LFS pointer
        adapter = read_json(self.folder / ADAPTER_CONFIG) if (self.folder / ADAPTER_CONFIG).is_file() else {}
        self._adapted, self._base = bool(adapter), None
        if adapter and not (self.folder / "config.json").is_file():
            self._base = self._base_of(adapter)
        require(
            self.file("config.json").is_file(),
            f"The model {name} has no config.json. Pass a whole model, such as the model/ folder of a finished run.",
        )
        if not self._base:
            self._require_known("tokenizer_config.json")
        try:
            config, tokenizer = (self.file(file).parent for file in ("config.json", "tokenizer_config.json"))
            self.config: Any = transformers.AutoConfig.from_pretrained(config, trust_remote_code=False)
            # This gives a Mistral the tokenizer that has a chat template, and mends the pattern that splits its text.
            options = {"fix_mistral_regex": True} if self.config.model_type.startswith(_MISTRALS) else {}
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                tokenizer, config=self.config, trust_remote_code=False, **options
            )
        except Exception as error:
            self._require_known("tokenizer.json")
            cause = first_line(error)
            raise Stop(
                f"transformers {transformers.__version__} cannot read the config or tokenizer of {name}: {cause}\n"
                "Upgrade transformers, or choose another model. Code that ships with a model is never run."
            ) from None
        require(
            self.tokenizer("a b", add_special_tokens=False)["input_ids"],
            f"The model {name} has no tokenizer files. Save its tokenizer into the same folder.",
        )
        if self.tokenizer.init_kwargs.get(NOTE_MARK) and not self._base:
            self._require_known(EXPORT_NOTE)
        if not self._base and "Classification" not in str(self.config.architectures):
            self._require_known("generation_config.json")
        if adapter.get("task_type") == "SEQ_CLS":
            self.config.architectures, self.config.num_labels = ["PeftModelForSequenceClassification"], 1
        self.text_config: Any = self.config.get_text_config()
        self.new_ids = self._add(list(dict.fromkeys(add_tokens))) if add_tokens else range(0)
        """Of those `add_tokens` that the tokenizer did not have."""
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
    def is_local(self) -> bool:
        return self._snapshot is None

    @property
    def place(self) -> str:
        """A name that finds it from any folder."""
        return str(self.folder.resolve()) if self.is_local else self.name

    def reference(self, name: str | None, max_length: int) -> "ModelSource":
        """The model `name`, checked to read the same token ids as this one. Without a name, this one."""
        if name is None:
            return self
        is_noted = name == self.note.get("reference")
        other = ModelSource(self._noted_place("reference", "Pass it as --ref-model.") if is_noted else name)
        require(
            not is_noted or self.note.get("reference_fingerprint") in (None, other.fingerprint),
            f"{other.name} has changed since it was the reference of {self.name}. Pass that one as --ref-model.",
        )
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

    def _add(self, tokens: list[str]) -> range:
        """As special tokens. The vocabulary grows only if its padding has no room."""
        require(all(map(str.strip, tokens)), "--add-tokens has a blank token. Remove it.")
        vocabulary = self.tokenizer.get_vocab()
        self.tokenizer.add_special_tokens({"extra_special_tokens": tokens}, replace_extra_special_tokens=False)
        ids = sorted(self.tokenizer.convert_tokens_to_ids([token for token in tokens if token not in vocabulary]))
        if known := [token for token in tokens if token in vocabulary]:
            say(f"--add-tokens: {self.name} has {', '.join(map(repr, known))} already. Such tokens keep their rows.")
        if not ids:
            return range(0)
        require(
            ids == list(range(start := max(vocabulary.values()) + 1, start + len(ids))),
            f"--add-tokens: the tokenizer of {self.name} has gaps in its ids. Add the tokens with transformers first.",
        )
        size = self.text_config.vocab_size
        for name in ("vocab_size", "vocab_size_per_layer_input"):
            if getattr(self.text_config, name, None) == size:
                setattr(self.text_config, name, max(size, ids[-1] + 1))
        return range(start, ids[-1] + 1)

    def _noted_place(self, kind: str, remedy: str) -> str:
        if self.note[kind] != LOCAL:
            return self.note[kind]
        path = places_file(self.file(EXPORT_NOTE).parent.resolve())
        require(
            path.is_file(),
            f"The {kind} of {self.name} was a local folder, whose path is not exported. {remedy}".strip(),
        )
        return read_json(path)[kind]

    def _base_of(self, adapter: dict[str, Any]) -> "ModelSource":
        name = adapter.get("base_model_name_or_path")
        try:
            if not name and self.note.get("base"):
                name = self._noted_place("base", "")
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
            if self._snapshot and not (self.folder / kind).is_file():
                self._snapshot.fetch([f"{kind}.index.json"])
                self._snapshot.fetch([path.name for path in weight_paths(self.folder, kind)], show_progress=True)
            paths = weight_paths(self.folder, kind)
            if paths == [self.folder / kind] and not paths[0].is_file():
                continue
            for path in paths:
                if self._snapshot:
                    self._snapshot.require_known(path.name)
                require(path.is_file(), f"The model {self.name} lacks {path.name}. Download or copy it again.")
                first_bytes(path)
            return paths
        for kind in kinds:
            if self._snapshot:
                self._snapshot.require_known(kind)
        raise Stop(f"The model {self.name} lacks {' or '.join(kinds)}. Download or copy it again, with its weights.")

    def _require_known(self, name: str) -> None:
        """Of a file that it could do without. Offline mode is the user's word that the cache has the whole model."""
        from huggingface_hub import is_offline_mode

        if self._snapshot and not is_offline_mode():
            self._snapshot.require_known(name, "If the cache has the whole model, set HF_HUB_OFFLINE=1.")
