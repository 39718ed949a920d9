"""Finds a model, on disk or on the Hub, and reads everything about it except the weights."""

from functools import cached_property
from pathlib import Path
from typing import Any

from common import distributed, memory
from common.files import digest, file_digest, read_json
from common.messages import Stop, first_line, require

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
INDEX = "model.safetensors.index.json"
EXPORT_NOTE = "plaintune.json"  # in an exported model: how its inputs were rendered


class ModelSource:
    """A model's config and tokenizer, and where its weights are. Nothing in the model's folder is ever executed."""

    @memory.no_garbage_collection()
    def __init__(self, name: str) -> None:
        import transformers

        transformers.logging.set_verbosity_error()  # what matters is checked and reported here
        self.name = name
        self._local = Path(name).expanduser().is_dir()
        self.folder = Path(name).expanduser() if self._local else self._download(_SMALL_FILES)
        require(
            (self.folder / "config.json").is_file(),
            f"The model {name} has no config.json. Pass a whole model, such as the model/ folder of a finished run.",
        )
        try:
            self.config: Any = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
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
        self.text_config: Any = self.config.get_text_config()
        quantised = (getattr(self.config, "quantization_config", None) or {}).get("quant_method")
        require(
            quantised in (None, "mxfp4"),
            f"The model {name} is quantised with {quantised}, which cannot be trained. Use its bf16 release.",
        )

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
        """The safetensors files, downloaded on first use."""
        names = ["model.safetensors"]
        if (self.folder / INDEX).is_file() and not (self.folder / names[0]).is_file():
            names = sorted(set(read_json(self.folder / INDEX)["weight_map"].values()))
        if not self._local and not all((self.folder / name).is_file() for name in names):
            self._download(names, revision=self.folder.name)
        for name in names:
            require(
                (self.folder / name).is_file(),
                f"The model {self.name} lacks {name}. Only safetensors weights are read, because other formats can run "
                "code. If you trust its files, load it with transformers and call save_pretrained.",
            )
        return [self.folder / name for name in names]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the config's and the weights' contents. The ranks share the reading, so all must ask."""
        files = [self.folder / "config.json", *self.weight_files]
        mine = files[distributed.rank() :: distributed.world()]
        return digest(distributed.interleave([file_digest(path) for path in mine]))

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

        (enable_progress_bars if revision and distributed.rank() == 0 else disable_progress_bars)()  # weights only
        try:
            folder = snapshot_download(self.name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])
        except errors.GatedRepoError:
            raise Stop(
                f"The model {self.name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
            ) from None
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            raise Stop(
                f"The model {self.name} is not a folder here, and the Hub did not give it ({first_line(error)}). "
                "Check the name and the network; for a private or gated model, run `hf auth login`."
            ) from None
        return Path(folder)
