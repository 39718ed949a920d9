# Long DPO of gpt-oss-120b, of which a public run went out of memory in step 2 until its optimizer moved to the host.
# Hardware: 24 x 140 GiB. docs/memory.md has the estimate.
# Differences: that run's data is not public, so this takes UltraFeedback, and the rate and steps are ours. Its layout was
# Megatron's. Here each node splits one pair at a time, so tokens never leave their node, and the third node only holds
# its shards: a batch of 3 would keep it busy too.
# Run at full size: no. It is tested for two steps on a tiny gpt-oss, and the two parallel flags on 4 CPU ranks.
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
  log_to: mlflow
  optimizer_offload: true
  expert_parallel: 8
  context_parallel: 8
  eval_size: 48
