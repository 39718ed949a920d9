"""The forward pass and the weights: packs, attention, the head, LoRA, loading, exporting and the self-check."""

from common.kernels.twins import Divergence
from common.model import lora
from common.model.export import export_model
from common.model.model import Model, compute_dtype
from common.model.offload import HostAdamW
from common.model.packing import Pack
from common.model.reference import reference_logps
from common.model.selfcheck import self_check
from common.model.teacher import Teacher
from common.model.weights import load_weights
