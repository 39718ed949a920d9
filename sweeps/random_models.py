"""Models with random weights and a tokenizer of their own, for checks and timings that need no network."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from common import distributed
from common.messages import require

PREFIX = "random:"
_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
_TINY, _LIVELY = (2, 128, 128, 2, 1, 64, 512), {"initializer_range": 0.05}


def _linear(heads: int, width: int) -> dict[str, int]:
    counts = {"linear_num_key_heads": heads, "linear_num_value_heads": heads}
    return counts | {"linear_key_head_dim": width, "linear_value_head_dim": width}


MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama-1b": ("llama", (16, 2048, 8192, 32, 8, 64, 128_256), {}),
    "llama-25m": ("llama", (6, 512, 1536, 8, 2, 64, 8192), {}),
    "qwen3.5-1b": ("qwen3_5_text", (16, 2048, 6144, 8, 2, 256, 128_256), _linear(16, 128)),
    "qwen3.5-50m": ("qwen3_5_text", (8, 512, 1536, 4, 2, 128, 32_768), _linear(4, 128)),
    "qwen2-narrow": ("qwen2", (24, 32, 32, 2, 1, 16, 4096), {}),
    "qwen3-tiny": ("qwen3", _TINY, _LIVELY),
    "gpt-oss-tiny": (
        "gpt_oss",
        _TINY,
        _LIVELY | {"sliding_window": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "qwen3.5-tiny": (
        "qwen3_5_text",
        _TINY,
        _LIVELY | _linear(2, 64) | {"layer_types": ["linear_attention", "full_attention"]},
    ),
}


def resolve(name: str, folder: Path, texts: Iterable[str]) -> str:
    """What to pass as --model. For random:NAME, that model in `folder`, with a vocabulary learnt from `texts`."""
    if not name.startswith(PREFIX):
        return name
    name = name.removeprefix(PREFIX)
    require(name in MODELS, f"There is no random model {name}. Choose from: {', '.join(MODELS)}.")
    if distributed.rank() == 0 and not (folder / name).is_dir():
        _write(*MODELS[name], folder / name, texts)
    distributed.barrier()
    return str(folder / name)


def _write(kind: str, sizes: tuple[int, ...], settings: dict[str, Any], folder: Path, texts: Iterable[str]) -> None:
    import transformers
    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    core = ByteLevelBPETokenizer()
    core.train_from_iterator(texts, sizes[-1], show_progress=False, special_tokens=["</s>", "<|turn|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(core.to_str()), eos_token="</s>", chat_template=_TEMPLATE
    )
    shared = {"max_position_embeddings": 131_072, "tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, **dict(zip(_SIZES.split(), sizes, strict=True)) | shared | settings
    )
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
