"""Models with random weights and a tokenizer of their own, for checks and timings that need no network."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from common import distributed
from common.messages import require

PREFIX = "random:"
_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_WORDS = "a boat came down the river at dawn with tea and old maps for nobody on this island".split()  # noqa: SIM905


class Sizes(NamedTuple):
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int


class Architecture(NamedTuple):
    model_type: str
    sizes: Sizes
    settings: dict[str, Any]  # the rest of its config


def _linear_attention(heads: int, width: int) -> dict[str, int]:
    return {
        "linear_num_key_heads": heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": width,
        "linear_value_head_dim": width,
    }


_TINY = Sizes(2, 128, 128, 2, 1, 64, 512)
_LARGE_INIT = {"initializer_range": 0.05}
MODELS = {
    "llama-1b": Architecture("llama", Sizes(16, 2048, 8192, 32, 8, 64, 128_256), {}),
    "llama-25m": Architecture("llama", Sizes(6, 512, 1536, 8, 2, 64, 8192), {}),
    "qwen3.5-1b": Architecture("qwen3_5_text", Sizes(16, 2048, 6144, 8, 2, 256, 128_256), _linear_attention(16, 128)),
    "qwen3.5-50m": Architecture("qwen3_5_text", Sizes(8, 512, 1536, 4, 2, 128, 32_768), _linear_attention(4, 128)),
    "qwen2-narrow": Architecture("qwen2", Sizes(24, 32, 32, 2, 1, 16, 4096), {}),
    "qwen3-tiny": Architecture("qwen3", _TINY, _LARGE_INIT),
    "gpt-oss-tiny": Architecture(
        "gpt_oss", _TINY, _LARGE_INIT | {"sliding_window": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
    ),
    "qwen3.5-tiny": Architecture(
        "qwen3_5_text",
        _TINY,
        _LARGE_INIT | _linear_attention(2, 64) | {"layer_types": ["linear_attention", "full_attention"]},
    ),
}


def random_text(generator: random.Random, words: int) -> str:
    """Words from a short list. Each is one token of a model from `resolve_for_random_text`."""
    return " ".join(generator.choices(_WORDS, k=words))


def resolve(name: str, folder: Path, texts: Iterable[str]) -> str:
    """Return what to pass as --model. random:NAME is written into `folder`, with a vocabulary learnt from `texts`."""
    if not name.startswith(PREFIX):
        return name
    name = name.removeprefix(PREFIX)
    require(name in MODELS, f"There is no random model {name}. Choose from: {', '.join(MODELS)}.")
    if distributed.rank() == 0 and not (folder / name).is_dir():
        _write(MODELS[name], folder / name, texts)
    distributed.barrier()
    return str(folder / name)


def resolve_for_random_text(name: str, folder: Path) -> str:
    """Call `resolve` with the vocabulary of `random_text`."""
    return resolve(name, folder, [random_text(random.Random(0), 999)])


def _write(architecture: Architecture, folder: Path, texts: Iterable[str]) -> None:
    import transformers
    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    model_type, sizes, settings = architecture
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, sizes.vocab_size, show_progress=False, special_tokens=["</s>", "<|turn|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(bpe.to_str()), eos_token="</s>", chat_template=_TEMPLATE
    )
    shared = {"max_position_embeddings": 131_072, "tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **(sizes._asdict() | shared | settings))
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
