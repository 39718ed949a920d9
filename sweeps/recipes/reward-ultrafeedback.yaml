# Bradley-Terry on UltraFeedback, of which a public run converged on Qwen2, to an accuracy of about 0.73, and not on Llama.
# Hardware: 8 x 80 GiB.
# Differences: rows over --max-length are dropped, and counted. There is no dropout.
# Run at full size: no. It is tested for two steps on a tiny model of each family.
script: reward.py
ranks: 8
flags:
  data: trl-lib/ultrafeedback_binarized
  eval_data: trl-lib/ultrafeedback_binarized@test
  batch_size: 64
  lr: 1e-5
  epochs: 1
  max_length: 2048
  eval_every: 50
grid:
  model: [Qwen/Qwen2-0.5B-Instruct, meta-llama/Llama-3.2-1B-Instruct]
