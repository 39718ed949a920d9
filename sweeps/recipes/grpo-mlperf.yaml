# MLPerf's GRPO settings and batch-size rule, on a single-turn task. It is not an MLPerf submission: that has its own
# model and multi-turn task. The three batch sizes are 256, 512 and 1,024 samples.
# Run at full size: no. It is tested for two steps on a tiny model.
script: grpo.py
ranks: 8
flags:
  model: Qwen/Qwen2.5-1.5B-Instruct
  data: openai/gsm8k
  eval_data: openai/gsm8k@test
  reward: math
  group_size: 16
  kl_coef: 0
  loss: dapo
  advantage: leave_one_out
  mask_truncated: true
  # These three values are ours, not MLPerf's. Tighten the two bounds as far as train/ratio_masked stays small.
  importance_cap: 2
  mask_ratio_below: 0.99
  mask_ratio_above: 1.01
  eval_samples: 4  # logs eval/pass@4
  eval_every: 1
  max_steps: 40
  lr: 1e-6
  max_grad_norm: 0.125
scale: {samples: 256, lr: 0.5, max_grad_norm: -0.5}
grid:
  batch_size: [16, 32, 64]
seeds: [0, 1, 2]
