# DPO of a 7B model on one node, over learning rate and beta. Trials with one seed share their reference log-probs.
# Run at full size: no. It is tested for two steps on a tiny model.
script: dpo.py
ranks: 8
flags:
  model: Qwen/Qwen2.5-7B-Instruct
  data: trl-lib/ultrafeedback_binarized
  eval_data: trl-lib/ultrafeedback_binarized@test
  batch_size: 128
  max_length: 2048
  lr_schedule: cosine
  warmup_steps: 40
  eval_every: 50
grid:
  lr: [5e-7, 1e-6]
  beta: [0.01, 0.1]
