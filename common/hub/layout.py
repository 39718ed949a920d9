"""The names of the files in a model's folder."""

from pathlib import Path

from common.files import read_json

WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
PROCESSORS = [f"{name}_config.json" for name in ("preprocessor", "processor", "video_preprocessor")]

EXPORT_NOTE = "plaintune.json"
"""The file in which an exported model says how it was trained, and how its inputs were rendered."""
PLACES = ("reference", "base")
"""The keys of the note that name other models."""
LOCAL = "(a local model)"
"""What the note says in place of a local path. The path itself is in the `places_file`."""

SMALL_FILES = [
    *("config.json", ADAPTER_CONFIG, EXPORT_NOTE, *PROCESSORS, "chat_template.jinja", "chat_template.json"),
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "spm.model", "tiktoken.model"),
    *("sentencepiece.bpe.model", "additional_chat_templates/tool_use.jinja"),
    "generation_config.json",
]
"""Every file but the weights that a model may need."""


def weight_paths(folder: Path, name: str = WEIGHTS[0]) -> list[Path]:
    """The file `name`, or the shards that its index lists. The paths may not exist."""
    index = folder / f"{name}.index.json"
    if (folder / name).is_file() or not index.is_file():
        return [folder / name]
    shards = set(read_json(index)["weight_map"].values())
    return [folder / shard for shard in sorted(shards)]


def places_file(export: Path) -> Path:
    """The file with an export's local paths. It lies beside the export, so that it is not uploaded with it."""
    return export.with_name(f".{export.name}.places.json")
