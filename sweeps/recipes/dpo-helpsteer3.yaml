# NeMo-RL's ten-step DPO test, whose accuracy at step 10 moved from 18 of 32 pairs to 16 with an upgrade of torch.
# That is train/accuracy here. The held-out accuracy has an interval, which shows how little two pairs can tell.
# Hardware: 8 x 80 GiB.
# Differences: the rows of a step, since the shuffle is ours. Ties and rows over --max-length are dropped, and counted.
# The weight decay is NeMo-RL's default. The six seeds are ours.
# Run at full size: no. It is tested for two steps on a tiny Qwen2.
script: dpo.py
ranks: 8
flags:
  model: Qwen/Qwen2.5-Math-7B
  data: nvidia/HelpSteer3:preference
  eval_data: nvidia/HelpSteer3:preference@validation
  batch_size: 32
  max_length: 3200
  max_steps: 10
  beta: 0.05
  lr: 1e-6
  warmup_steps: 10
  weight_decay: 0.1
  activation_checkpointing: true
seeds: [0, 1, 2, 3, 4, 5]
