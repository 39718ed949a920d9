# The algorithm of MLPerf's GRPO reference: an outside agent repairs repositories with Qwen3.5-397B, for up to 30 turns
# and 65,536 tokens. It is not an MLPerf submission. Bring the tasks and the agent, which returns 0 or 1:
#   --set data=train.jsonl eval_data=held_out.jsonl agent=my_agent.py:repair
# The three batch sizes are 256, 512 and 1,024 samples, and the target is an eval/pass@4 of 0.69.
# Run at full size: no. It is tested on tiny models, with the built-in sampler and with vLLM on a CPU. The layout is
# sweeps.fit's estimate (docs/memory.md), and the servers' parallelism is untried.
script: grpo.py
ranks: 8
slurm: {nodes: 32}
engine: {nodes: 24, flags: --tensor-parallel-size 8}
flags:
  model: Qwen/Qwen3.5-397B-A17B
  data: train.jsonl
  eval_data: held_out.jsonl
  agent: my_agent.py:repair
  max_turns: 30
  max_length: 65536
  max_new_tokens: 49152  # sampled in an episode. It leaves the rest of --max-length for a task's own text
  tool_timeout: 1800
  group_size: 16
  max_staleness: 1
  freeze_router: true
  loss: dapo  # a mean over tokens. With one update in a step, the ratio is 1
  kl_coef: 0
  advantage: leave_one_out_standardised
  mask_ratio_below: 0.999
  mask_ratio_above: 1.002
  eval_samples: 4
  eval_every: 1
  max_steps: 40
  lr: 1e-6
  max_grad_norm: 0.125
  activation_checkpointing: true
  expert_parallel: 8
  context_parallel: 8
scale: {samples: 256, lr: 0.5, max_grad_norm: -0.5}
grid:
  batch_size: [16, 32, 64]
seeds: [0, 1, 2]
