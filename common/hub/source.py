"""A model's config and tokenizer, and where its weights are."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml

from common import distributed, memory
from common.files import digest, file_digest, read_json
from common.files.text import first_bytes
from common.hub.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    EXPORT_NOTE,
    LOCAL,
    PROCESSORS,
    SMALL_FILES,
    WEIGHTS,
    places_file,
    weight_paths,
)
from common.hub.naming import locate
from common.hub.processor import ReadsNoImages, load_processor, parse_image_args
from common.hub.repository import Repository
from common.messages import Stop, first_line, require, say

_MISTRALS = ("mistral", "ministral", "mixtral", "pixtral", "voxtral")


class ModelSource:
    """A model's config and tokenizer, and the paths of its weights. Nothing in the model's folder is ever executed.

    `name` is whatever `locate` takes. NAME@REVISION pins a model on the Hub. As in transformers, a peft adapter applies
    to the weights beside it, or else to the model that it names. `image_args` is a JSON object for its processor.
    """

    @memory.no_garbage_collection()
    def __init__(self, name: str, add_tokens: Sequence[str] = (), image_args: str = "{}") -> None:
        import transformers

        transformers.logging.set_verbosity_error()  # what matters is checked and reported here
        self.name = name
        folder = Path(locate(name)).expanduser()
        self._repository = None if folder.is_dir() else Repository(name)
        self.folder = self._repository.folder if self._repository else folder
        self._fetch_small_files()

        adapter = read_json(self.folder / ADAPTER_CONFIG) if (self.folder / ADAPTER_CONFIG).is_file() else {}
        self._has_adapter = bool(adapter)
        self._base: ModelSource | None = None  # `_open_base` reads this folder's files, which looks here
        if self._has_adapter and not (self.folder / "config.json").is_file():
            self._base = self._open_base(adapter)

        self.config, self.tokenizer = self._load_config_and_tokenizer()
        self._check_tokenizer()
        if adapter.get("task_type") == "SEQ_CLS":
            self.config.architectures = ["PeftModelForSequenceClassification"]
            self.config.num_labels = 1
        self.text_config: Any = self.config.get_text_config()

        self.adapted_ids: list[int] = _token_indices(adapter) + (self._base.adapted_ids if self._base else [])
        """The tokens whose embedding rows the model's adapters replace."""
        self.new_ids = self._add_tokens(list(dict.fromkeys(add_tokens)))
        """The tokens that the stored weights have no rows for: those that an adapter added, and then `add_tokens`."""
        self.trained_ids = list(self.new_ids) if add_tokens else []
        """The tokens whose rows LoRA trains. `Run` adds any of the chat template's that the model was never taught."""
        self._refuse_quantised_weights()

        self.image_token_id: Any = getattr(self.config, "image_token_id", None)
        """The id at which the model takes in one token of an image. A model of text has None."""
        self.largest_image: str | None = None
        """The digest of the data's image with the most tokens. `load_data` sets it, for the checks at start-up."""
        self.image_args = parse_image_args(image_args)
        if self.image_args:
            self.require_images()

    @property
    def base(self) -> "ModelSource":
        """The model that has the weights: this one, unless it is only an adapter."""
        return self._base.base if self._base else self

    def file(self, name: str) -> Path:
        """One of the model's small files, which may not exist. An adapter's file is preferred to its base's."""
        if self._base and not (self.folder / name).is_file():
            return self._base.file(name)
        return self.folder / name

    def tokenize(self, text: str) -> list[int]:
        """The ids of a text, without BOS or EOS."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def processor(self) -> Any:
        """transformers' processor, which turns images into the tower's inputs."""
        return load_processor(self.name, self.config, self.file, self.image_args)

    def require_images(self) -> None:
        """Stop unless the model has a processor for images that accepts `image_args`."""
        if not getattr(self.processor, "image_token", None) or self.image_token_id is None:
            raise ReadsNoImages(f"{self.name} has no token that stands for an image. Choose another model.")

    @property
    def pad_id(self) -> int:
        """The id that is read in place of an image token which no image fills."""
        return getattr(self.text_config, "pad_token_id", None) or self.tokenizer.pad_token_id or 0

    @property
    def processor_fingerprint(self) -> str:
        files = [file_digest(self.file(name)) for name in PROCESSORS if self.file(name).is_file()]
        return digest(files, self.image_args)

    def see_images_like(self, other: "ModelSource") -> None:
        """Take on `other`'s --image-args and its data's images, as a reference or a teacher must."""
        self.image_args = other.image_args
        self.largest_image = other.largest_image
        if self.largest_image:
            self.require_images()

    @property
    def context(self) -> int | None:
        """The most tokens that the model reads, if it has a limit."""
        return getattr(self.text_config, "max_position_embeddings", None)

    def max_length(self, requested: int | None, default: int = 4096) -> int:
        """The token limit for a prompt plus one response: `requested` if the model's context allows it."""
        context = self.context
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
        return self._repository is None

    @property
    def place(self) -> str:
        """A name that finds this model from any working directory."""
        return str(self.folder.resolve()) if self.is_local else self.name

    def reference(self, name: str | None, max_length: int) -> "ModelSource":
        """The model `name`, which must have this vocabulary. Returns `self` for no name, or for the same weights."""
        if name is None:
            return self
        other = self._open_noted_reference() if name == self.note.get("reference") else ModelSource(name)
        other.max_length(max_length)  # stops if the reference's context is too short
        require(
            other.tokenizer.get_vocab() == self.tokenizer.get_vocab(),
            f"{name} has another vocabulary than {self.name}. Choose a reference with the same tokenizer.",
        )
        if other.fingerprint == self.fingerprint:
            return self
        other.see_images_like(self)
        return other

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files of the base model's weights, which are downloaded on first use."""
        return self._base.weight_files if self._base else self._fetch_weights(WEIGHTS)

    @cached_property
    def adapter_files(self) -> list[Path]:
        """The adapters to add to the weights, in order."""
        of_the_base = self._base.adapter_files if self._base else []
        of_this_model = self._fetch_weights(ADAPTER_WEIGHTS) if self._has_adapter else []
        return of_the_base + of_this_model

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the config's and the weights' contents. The ranks share the reading, so all must call this."""
        paths = [self.file("config.json"), *self.weight_files]
        for adapter in self.adapter_files:
            paths += [adapter, adapter.with_name(ADAPTER_CONFIG)]
        local_paths = paths[distributed.rank() :: distributed.world()]
        local_digests = [_cached_file_digest(path, path.stat().st_ctime_ns) for path in local_paths]
        return digest(distributed.interleave(local_digests))

    def _fetch_small_files(self) -> None:
        if self._repository:
            self._repository.fetch(SMALL_FILES)
        for name in SMALL_FILES:
            if (self.folder / name).is_file():
                first_bytes(self.folder / name)  # refuses a Git LFS pointer

    def _load_config_and_tokenizer(self) -> tuple[Any, Any]:
        import transformers

        require(
            self.file("config.json").is_file(),
            f"The model {self.name} has no config.json. Pass a whole model, such as the model/ folder of a finished "
            "run.",
        )
        try:
            config = transformers.AutoConfig.from_pretrained(self.file("config.json").parent, trust_remote_code=False)
            # This gives a Mistral the tokenizer that has a chat template, and mends the pattern that splits its text.
            options = {"fix_mistral_regex": True} if config.model_type.startswith(_MISTRALS) else {}
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.file("tokenizer_config.json").parent, config=config, trust_remote_code=False, **options
            )
        except Exception as error:
            cause = first_line(error)
            raise Stop(
                f"transformers {transformers.__version__} cannot read the config or tokenizer of {self.name}: {cause}\n"
                "Upgrade transformers, or choose another model. Code that ships with a model is never run."
            ) from None
        return config, tokenizer

    def _refuse_quantised_weights(self) -> None:
        quantisation = getattr(self.config, "quantization_config", None) or {}
        method = quantisation.get("quant_method", "its quantization_config")
        if not quantisation or method == "mxfp4":
            return
        raise Stop(
            f"The model {self.name} is quantised with {method}, which cannot be loaded. Use "
            f"{self._unquantised_name() or 'its bf16 release'}. With --lora-rank, --quantize nf4 holds that in 4 bits."
        )

    def _unquantised_name(self) -> str | None:
        """The model that this one was quantised from, if its card or its config says."""
        from huggingface_hub import metadata_load

        if self._repository:
            self._repository.fetch(["README.md"])
        card: dict[str, Any] = {}
        with suppress(OSError, ValueError, yaml.YAMLError):
            card = metadata_load(self.file("README.md")) or {}
        named = card.get("base_model") or read_json(self.file("config.json")).get("_name_or_path")
        return ", ".join(map(str, named)) if isinstance(named, list) else named

    def _check_tokenizer(self) -> None:
        text = "the cat sat"
        ids = self.tokenize(text)
        require(ids, f"The model {self.name} has no tokenizer files. Save its tokenizer into the same folder.")
        decoded = self.tokenizer.decode(ids)
        require(
            decoded.strip() == text or self.tokenizer.unk_token_id in ids,
            f"As transformers loads it, the tokenizer of {self.name} turns {text!r} into {decoded!r}. Upgrade "
            'transformers, or set "tokenizer_class" to "PreTrainedTokenizerFast" in its tokenizer_config.json.',
        )

    def _add_tokens(self, tokens: list[str]) -> range:
        """Add `tokens` to the tokenizer as special tokens. Returns their new ids and those that adapters added."""
        if not tokens and not self.adapted_ids:
            return range(0)
        require(all(token.strip() for token in tokens), "--add-tokens has a blank token. Remove it.")
        vocabulary = self.tokenizer.get_vocab()
        first_new_id = max(self.base.tokenizer.get_vocab().values()) + 1
        if tokens:
            self.tokenizer.add_special_tokens({"extra_special_tokens": tokens}, replace_extra_special_tokens=False)
        if known := [token for token in tokens if token in vocabulary]:
            say(f"--add-tokens: {self.name} has {', '.join(map(repr, known))} already. Such tokens keep their rows.")

        added_now = self.tokenizer.convert_tokens_to_ids([token for token in tokens if token not in vocabulary])
        added_by_adapters = [token_id for token_id in self.adapted_ids if token_id >= first_new_id]
        ids = sorted({*added_now, *added_by_adapters})
        if not ids:
            return range(0)
        new_ids = range(first_new_id, first_new_id + len(ids))
        require(
            ids == list(new_ids),
            f"The new tokens of {self.name} leave gaps in its ids. Add the tokens with transformers first.",
        )
        self._grow_vocabulary(new_ids.stop)
        return new_ids

    def _grow_vocabulary(self, needed_size: int) -> None:
        """Raise the config's vocabulary size to `needed_size`, unless the embedding has enough spare rows already."""
        size = self.text_config.vocab_size
        for name in ("vocab_size", "vocab_size_per_layer_input"):
            if getattr(self.text_config, name, None) == size:
                setattr(self.text_config, name, max(size, needed_size))

    def _noted_place(self, kind: str, remedy: str) -> str:
        """The name or path of the model that the export note calls "reference" or "base"."""
        if self.note[kind] != LOCAL:
            return self.note[kind]
        path = places_file(self.file(EXPORT_NOTE).parent.resolve())
        require(
            path.is_file(),
            f"The {kind} of {self.name} was a local folder, whose path is not exported. {remedy}".strip(),
        )
        return read_json(path)[kind]

    def _open_noted_reference(self) -> "ModelSource":
        """The reference that this model was trained against, which must not have changed since."""
        reference = ModelSource(self._noted_place("reference", "Pass it as --ref-model."))
        require(
            self.note.get("reference_fingerprint") in (None, reference.fingerprint),
            f"{reference.name} has changed since it was the reference of {self.name}. Pass that one as --ref-model.",
        )
        return reference

    def _open_base(self, adapter: dict[str, Any]) -> "ModelSource":
        """The model that an adapter applies to, given the adapter's config."""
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

    def _fetch_weights(self, names: tuple[str, ...]) -> list[Path]:
        """The paths of the first of `names` that the model has, as one file or as shards."""
        for name in names:
            if self._repository and not (self.folder / name).is_file():
                self._repository.fetch([f"{name}.index.json"])
                self._repository.fetch([path.name for path in weight_paths(self.folder, name)])
            paths = weight_paths(self.folder, name)
            is_sharded = paths != [self.folder / name]
            if not is_sharded and not (self.folder / name).is_file():
                continue
            for path in paths:
                require(path.is_file(), f"The model {self.name} lacks {path.name}. Download or copy it again.")
                first_bytes(path)  # refuses a Git LFS pointer
            return paths
        raise Stop(f"The model {self.name} lacks {' or '.join(names)}. Download or copy it again, with its weights.")


@cache
def _cached_file_digest(path: Path, changed_at_ns: int) -> str:
    """A file's digest, cached because a sweep asks for it for every trial. `changed_at_ns` only keys the cache."""
    return file_digest(path)


def _token_indices(adapter: dict[str, Any]) -> list[int]:
    """The tokens whose rows an adapter trains. peft stores one list, or a dict of a list for each layer."""
    indices = adapter.get("trainable_token_indices") or []
    if isinstance(indices, dict):
        return [token_id for layer_ids in indices.values() for token_id in layer_ids]
    return indices
