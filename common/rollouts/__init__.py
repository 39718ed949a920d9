"""Sampling episodes from the policy, and scoring them."""

from common.rollouts.collector import Collector, Ticket
from common.rollouts.draws import Request
from common.rollouts.engine import Engine
from common.rollouts.episodes import Episode, Rollout
from common.rollouts.player import Player
from common.rollouts.rewards import Rewards
from common.rollouts.sampler import Sample, Sampler, Seed
from common.rollouts.servers import Needs
