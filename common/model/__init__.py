"""The forward pass and the weights: packs, attention, the head, LoRA, loading, exporting and the self-check."""

from common.kernels.reference import Divergence
from common.model.model import Model, compute_dtype
from common.model.packs.packing import Pack
from common.model.parallel.optimizer import AdamW, HostAdamW
from common.model.reference import reference_logps, reference_token_logps
from common.model.selfcheck import self_check
from common.model.teacher import Teacher
from common.model.weights.export import export_model
from common.model.weights.load import load_weights
