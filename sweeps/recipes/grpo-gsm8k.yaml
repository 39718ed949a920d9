# GRPO on GSM8K with the maths reward.
# Run at full size: no. It is tested for two steps on a tiny model.
script: grpo.py
ranks: 8
flags:
  model: Qwen/Qwen2.5-1.5B-Instruct
  data: openai/gsm8k
  eval_data: openai/gsm8k@test
  reward: math
  batch_size: 64
  group_size: 8
  max_new_tokens: 512
  epochs: 2
  eval_every: 20
grid:
  lr: [1e-6, 3e-6]
seeds: [0, 1, 2]
