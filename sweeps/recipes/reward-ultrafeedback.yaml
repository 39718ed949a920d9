# One reward-model recipe on two model families. A public run of it on Qwen2 reaches an accuracy of about 0.73.
# Run at full size: no. It is tested for two steps on a tiny model.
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
