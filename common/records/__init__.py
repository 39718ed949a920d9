"""Reads what a run directory holds. Nothing here needs torch, so the tools that compare runs start quickly."""

from common.records.config import (
    FORMAT,
    LENGTH_FLAGS,
    NOT_FLAGS,
    Config,
    changed_flags,
    fixed_flags,
    flags_of,
    has_last_model,
    last_step,
    read_config,
)
from common.records.earlier_releases import defaults_in_use
from common.records.lines import METRICS_FILE, ROLLOUTS_FILE, Record, read_backwards, read_forwards, read_lines
from common.records.metrics import hides_failures, lowest_reward, should_fall
from common.records.workload import Workload
