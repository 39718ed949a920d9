"""Parallelism beyond FSDP: experts and context split between ranks, gradient accumulation and offloading."""

from common.model.parallel.parallel import even_cut, left_whole, split
