# Dolly's own instruction tuning, of which a public run with another tool logged a loss of 0 and a rate of 0 to its end.
# Here a step's loss is a mean over response tokens that are counted, and a run that trains none is stopped.
# Hardware: 1 x 80 GiB.
# Differences: weights and the optimizer are fp32, with bf16 for compute. Rows are held out by prompt. dolly-v2-3b has
# the three tokens already, and a base such as EleutherAI/pythia-2.8b gets new rows for them.
# Run at full size: no. It is tested for two steps on a tiny GPT-NeoX, and has trained pythia-70m.
script: sft.py
flags:
  model: databricks/dolly-v2-3b
  data: databricks/databricks-dolly-15k
  chat_template: dolly.jinja
  columns: system=context  # the template shows it as the input
  add_tokens: ["### End", "### Instruction:", "### Response:\n"]
  precision: bf16
  batch_size: 2
  lr: 5e-6
  lr_schedule: linear
  warmup_steps: 50
  epochs: 2
  max_length: 2048
  activation_checkpointing: true
