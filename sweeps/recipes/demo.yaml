# Three learning rates and two seeds of a small reward model. It needs no GPU.
# Run at full size: yes, on two CPU cores. The picture in the README is its report.
script: reward.py
flags:
  model: EleutherAI/pythia-70m
  data: demo
  batch_size: 8
  max_steps: 12
  eval_size: 64
  eval_every: 2
  save_every: 6
  keep_checkpoints: 1
grid:
  lr: [1e-7, 1e-6, 1e-5]
seeds: [0, 1]
