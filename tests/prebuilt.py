"""Imported by the server that launched runs are forked from, so that they share one build of the C kernels."""

import torch

from common import native

native.library(torch.float32)
native.library(torch.bfloat16)
