"""Groups of episodes, from rows to rewards, on one event loop."""

from common.rollouts.collector import Collector, PendingRollouts
from common.rollouts.episodes import Call, Episode, Rollout, for_each_part, mean_metrics
from common.rollouts.rewards import Rewards
from common.rollouts.sampling import Engine, Request, Sample, Sampler, Seed, ServerSettings
from common.rollouts.tasks import Task
