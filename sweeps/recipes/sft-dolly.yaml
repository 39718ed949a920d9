# Instruction tuning on Dolly, where a public run with another tool logged a loss of 0 to its end. Here every step's loss
# is a mean over response tokens that are counted, and a run that trains none is stopped.
# Run at full size: no. It is tested for two steps on a tiny model.
script: sft.py
ranks: 8
flags:
  model: Qwen/Qwen2.5-7B-Instruct
  data: databricks/databricks-dolly-15k
  batch_size: 64
  lr: 1e-5
  warmup_steps: 10
  epochs: 2
  max_length: 2048
  eval_every: 50
