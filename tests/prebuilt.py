"""Imported by the server that launched runs are forked from, so that they share one build of the C and C++ code."""

import torch

from common.kernels.cpu import native

native.keep_freed_pages()
native.library(torch.float32)
native.library(torch.bfloat16)
