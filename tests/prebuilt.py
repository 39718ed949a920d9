"""Imported by the server that launched runs are forked from, so that they share what is slow only the first time."""

import atexit
import gc

import torch
import transformers
import tyro
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import common.rollouts
import common.run  # noqa: F401
from common.files import code_digest
from common.kernels.cpu import native

native.keep_freed_pages()
native.library(torch.float32)
native.library(torch.bfloat16)
get_checkpoint_conversion_mapping("llama")
code_digest()
tyro.cli(lambda: None, args=[])
for name in ("TrainerState", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "Qwen3_5MoeForCausalLM", "GptOssForCausalLM"):
    getattr(transformers, name)
for name in ("Qwen2_5_VL", "Qwen3VL", "Gemma3", "Gemma4", "Idefics3", "Llava"):
    getattr(transformers, f"{name}ForConditionalGeneration"), getattr(transformers, f"{name}Processor")
gc.freeze()  # a collection in a child would otherwise walk, and so copy, every page
atexit.register(gc.unfreeze)
