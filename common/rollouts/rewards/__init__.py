"""Scores a group with the sources that --reward names: `math`, Python functions, and reward models."""

from common.rollouts.rewards.sources import Rewards, ScoredGroup
