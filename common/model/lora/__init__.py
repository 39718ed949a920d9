"""LoRA: adapters and trained token rows beside frozen weights, and peft's files for them."""

from common.model.lora.lora import adapters_off
