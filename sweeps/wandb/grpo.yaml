# From the project's root: wandb sweep --project plaintune sweeps/wandb/grpo.yaml, then the `wandb agent` line it prints.
# Each trial takes all of the agent's GPUs, and gets a directory of its own under runs/.
program: grpo.py
method: bayes
metric: {name: eval/reward, goal: maximize}
command: [torchrun, --standalone, --nproc_per_node=gpu, "${program}", "${args}"]
parameters:
  wandb_project: {value: plaintune}
  model: {value: Qwen/Qwen2.5-0.5B-Instruct}
  lr: {distribution: log_uniform_values, min: 3.0e-7, max: 1.0e-5}
  minibatches: {value: 4}  # with one update in a step, cispo would be dapo
  loss: {values: [dapo, dr_grpo, cispo]}
  mask_truncated: {values: [true, false]}
