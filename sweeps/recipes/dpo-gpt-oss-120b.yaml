# Long DPO of gpt-oss-120b on 3 x 8 H200s. docs/memory.md has the estimate behind the memory flags.
# A batch of 2 gives only two ranks work: the others hold shards. Raise it to 24 at no cost in memory.
# Run at full size: no. It is tested for two steps on a tiny model.
script: dpo.py
ranks: 8
slurm:
  nodes: 3
  time: 24:00:00
flags:
  model: openai/gpt-oss-120b
  data: trl-lib/ultrafeedback_binarized
  batch_size: 2
  max_steps: 500
  max_length: 5000
  sft_weight: 0.1
  average_logps: true
  activation_checkpointing: true
  eval_size: 48
