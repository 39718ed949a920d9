"""Groups of episodes, from rows to rewards, on one event loop."""

from common.rollouts.collector import Collector
from common.rollouts.episodes import Call, Episode, Rollout
from common.rollouts.rewards import Rewards
from common.rollouts.sampling import Engine, Request, Sample, Sampler, Seed, ServerSettings
from common.rollouts.summaries import for_each_part, is_flat, mean_metrics, rewards_of
from common.rollouts.tasks import Task
