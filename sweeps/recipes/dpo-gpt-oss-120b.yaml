# Long DPO of gpt-oss-120b on 3 x 8 H200s. docs/memory.md has the estimate behind the memory flags.
# Each node splits one pair at a time, so a batch of 3 keeps all 24 ranks busy, and tokens never leave their node.
# Run at full size: no. It is tested for two steps on a tiny model, and the two parallel flags on 4 CPU ranks.
script: dpo.py
ranks: 8
slurm:
  nodes: 3
  time: 24:00:00
flags:
  model: openai/gpt-oss-120b
  data: trl-lib/ultrafeedback_binarized
  batch_size: 3
  max_steps: 500
  max_length: 5000
  sft_weight: 0.1
  average_logps: true
  expert_parallel: 8
  context_parallel: 8
  eval_size: 48
