"""Tiny random models of every family, a tokenizer for them, and small data files."""

import json
import random
from types import SimpleNamespace

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
WORDS = "the a cat dog sat ran on under mat tree good bad answer Paris is very not user assistant and then".split()  # noqa: SIM905
VOCAB = 336
WINDOW = 8

BASE = dict(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=512,
    bos_token_id=0,
    eos_token_id=1,
    pad_token_id=None,
)
ALTERNATING = dict(sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
LONGROPE = dict(
    rope_type="longrope",
    rope_theta=1e4,
    short_factor=[1.0] * 4,
    long_factor=[3.0] * 4,
    original_max_position_embeddings=40,
)
LINEAR = dict(
    layer_types=["linear_attention", "full_attention"],
    head_dim=16,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
LATENT = dict(
    q_lora_rank=16, kv_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=8, v_head_dim=8, num_key_value_heads=4
)
LATENT |= dict(n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1, moe_intermediate_size=16)
LATENT |= dict(first_k_dense_replace=1)
PER_LAYER = dict(vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=8)
LOCAL_EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)

# name: (model type, config, whether it is packed). docs/models.md lists the same names.
FAMILIES = {
    "Llama": ("llama", dict(tie_word_embeddings=True, attention_dropout=0.3), True),
    "Qwen2": ("qwen2", dict(use_sliding_window=True, **ALTERNATING), True),
    "Qwen3": ("qwen3", dict(head_dim=16), True),
    "Qwen3-MoE": ("qwen3_moe", EXPERTS, True),
    "Mistral": ("mistral", dict(sliding_window=WINDOW), True),
    "Mixtral": ("mixtral", dict(sliding_window=WINDOW, router_jitter_noise=0.2, **LOCAL_EXPERTS), True),
    "Gemma 2": (
        "gemma2",
        dict(head_dim=8, attn_logit_softcapping=1.0, final_logit_softcapping=3.0, **ALTERNATING),
        True,
    ),
    "Gemma 3": ("gemma3_text", dict(head_dim=8, **ALTERNATING), True),
    "Gemma 3 multimodal": ("gemma3", dict(head_dim=8, **ALTERNATING), True),
    "Phi-3": ("phi3", dict(sliding_window=WINDOW, resid_pdrop=0.2), True),
    "Granite": ("granite", dict(logits_scaling=4.0, attention_multiplier=0.2, embedding_multiplier=2.0), True),
    "OLMo 2": ("olmo2", {}, True),
    "Cohere": ("cohere", dict(logit_scale=0.5), True),
    "GPT-NeoX": ("gpt_neox", dict(num_key_value_heads=4), True),
    "GPT-2": ("gpt2", dict(num_key_value_heads=4), True),
    "gpt-oss": ("gpt_oss", dict(head_dim=8, intermediate_size=32, **LOCAL_EXPERTS, **ALTERNATING), True),
    "DeepSeek-V3": ("deepseek_v3", LATENT, True),
    "Gemma 4": ("gemma4_text", dict(head_dim=8, global_head_dim=16, **PER_LAYER, **ALTERNATING), True),
    "Qwen3.5": ("qwen3_5_text", LINEAR, True),
    "Qwen3.5-MoE": ("qwen3_5_moe_text", dict(shared_expert_intermediate_size=16, **LINEAR, **EXPERTS), True),
    "Qwen3.5 multimodal": ("qwen3_5", LINEAR, True),
    "Qwen3-Next": ("qwen3_next", dict(shared_expert_intermediate_size=16, **LINEAR, **EXPERTS), True),
    "Phi-MoE": ("phimoe", dict(sliding_window=WINDOW, **LOCAL_EXPERTS), False),
    "Phi-3 past its RoPE switch": ("phi3", dict(rope_parameters=LONGROPE, original_max_position_embeddings=40), False),
    "BLOOM": ("bloom", {}, False),
}
VISION = {
    "gemma3": dict(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28, patch_size=14
    ),
    "qwen3_5": dict(
        depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32, num_position_embeddings=16
    ),
}


def sentence(generator, low, high):
    return " ".join(generator.choices(WORDS, k=generator.randint(low, high)))


TEACHER = dict(hidden_size=48, num_hidden_layers=3, vocab_size=VOCAB + 22, seed=1)  # wider, deeper and padded


def tokenizer(template=TEMPLATE, special=(), adds_bos=True):
    """Byte-level BPE with pad = EOS. It adds BOS, and so does the template."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    generator = random.Random(0)
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=["<s>", "</s>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([sentence(generator, 9, 9) + "\n\n" for _ in range(200)], trainer)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )
    wrapped.add_tokens(list(special), special_tokens=True)
    wrapped.chat_template = template
    return wrapped


def source_of(tokenizer, config, folder):
    """Stands in for a `ModelSource` that has no limit to its context."""
    limits = dict(context=None, max_length=lambda requested, default=4096: requested or default)
    limits |= dict(processor_fingerprint="")
    return SimpleNamespace(
        name="tiny", tokenizer=tokenizer, config=config, text_config=config, file=folder.joinpath, note={}, **limits
    )


def auto_class(config):
    multimodal = config.get_text_config() is not config
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def save_model(folder, family="Llama", seed=0, template=TEMPLATE, **changes):
    kind, settings, _ = FAMILIES[family]
    settings = json.loads(json.dumps(BASE | settings | changes))
    if kind in VISION:
        extra = dict(mm_tokens_per_image=4) if kind == "gemma3" else {}
        settings = dict(text_config=settings, vision_config=VISION[kind], **extra)
    config = transformers.AutoConfig.for_model(kind, **settings)
    torch.manual_seed(seed)
    model = auto_class(config).from_config(config)
    with torch.no_grad():  # large enough that attention, norms, biases and sinks all matter
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # so that a state lasts for many tokens
                parameter.fill_(-3)
            parameter.add_(torch.randn_like(parameter) * (1.0 if "sinks" in name else 0.1))
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def pairs(count, seed=0):
    """Learnable: the chosen response ends in "good", the rejected in "bad"."""
    generator = random.Random(seed)
    return [
        {
            "prompt": sentence(generator, 2, 14),
            "chosen": sentence(generator, 1, 14) + " good",
            "rejected": sentence(generator, 1, 14) + " bad",
        }
        for _ in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
