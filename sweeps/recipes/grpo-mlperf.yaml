# MLPerf's GRPO reference, qwen35_397b_grpo: an outside agent repairs repositories with Qwen3.5-397B, for up to 30 turns
# and 65,536 tokens. It is not an MLPerf submission. Bring the tasks and the agent, which returns 0 or 1:
#   --set data=train.jsonl eval_data=held_out.jsonl agent=my_agent.py:repair
# The four batch sizes are 256, 512, 1,024 and 1,152 samples. `scale` gives each its rate and its clip.
# Hardware: 64 x 140 GiB train, and 192 more serve.
# Differences: the reference gives a whole episode 1,800 s, and --tool-timeout is the time between two replies. An
# episode may sample 49,152 of its tokens. The layout is sweeps.fit's (docs/memory.md), the servers' parallelism is
# untried, and the limit of 40 steps is ours.
# Run at full size: no. It is tested on tiny models, with the built-in sampler and with vLLM on a CPU.
script: grpo.py
ranks: 8
slurm: {nodes: 32}
engine: {nodes: 24, flags: --tensor-parallel-size 8}
flags:
  model: Qwen/Qwen3.5-397B-A17B
  data: train.jsonl
  eval_data: held_out.jsonl
  agent: my_agent.py:repair
  shuffle: false
  template_args: '{"enable_thinking": false}'
  max_turns: 30
  max_length: 65536
  max_new_tokens: 49152  # sampled in an episode. It leaves the rest of --max-length for a task's own text
  tool_timeout: 1800
  group_size: 16
  max_staleness: 1
  inflight_updates: false
  engine_sync: nccl
  freeze_router: true
  loss: dapo  # a mean over tokens. With one update in a step, the ratio is 1
  kl_coef: 0
  advantage: leave_one_out_standardised
  mask_truncated: true
  importance_cap: inf
  drop_gap_above: 2
  mask_ratio_below: 0.999
  mask_ratio_above: 1.002
  eval_samples: 4
  eval_temperature: 0.1
  eval_top_p: 0.95
  eval_every: 1
  stop_at: eval/pass@4=0.69
  max_steps: 40
  lr: 1e-6
  max_grad_norm: 0.125
  activation_checkpointing: true
  expert_parallel: 8
  context_parallel: 8
scale: {samples: 256, lr: 0.5, max_grad_norm: -0.5}
grid:
  batch_size: [16, 32, 64, 72]
when:  # ceil(2.5 + 3840 / samples in a step)
  batch_size=16: {eval_from: 18}
  batch_size=32: {eval_from: 10}
  batch_size=64: {eval_from: 7}
  batch_size=72: {eval_from: 6}
seeds: [0, 1, 2, 3, 4, 5]
