"""Before step 1: compares our fast path with the model's own plain forward, on this device, values and gradients."""

from common.model.selfcheck.check import divergence_kernel, self_check, self_check_with_an_image
from common.model.selfcheck.probe import PROBE_TEXT, gives_finite_outputs, probe_ids
