"""Token ids in, sampled ids and log-probs out: from the built-in sampler, or from vLLM servers."""

from common.rollouts.sampling.builtin.sampler import Sample, Sampler
from common.rollouts.sampling.draws import Reply, Request, Seed
from common.rollouts.sampling.vllm.engine import Engine
from common.rollouts.sampling.vllm.servers import ServerSettings
