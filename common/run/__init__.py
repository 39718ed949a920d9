"""The run directory, its checkpoints, and the guards that stop a run which is not training."""

from common.records import Workload
from common.run import checkpoint, guards
from common.run.memory_check import costliest_pack, sampler_prompt_tokens
from common.run.run import Run
from common.run.saved import export_checkpoints
