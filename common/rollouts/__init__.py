"""Sampling completions from the policy, and scoring them."""

from common.rollouts.rewards import Rewards
from common.rollouts.sampler import Sample, Sampler, Seed
