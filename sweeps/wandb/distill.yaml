# From the project's root: wandb sweep --project plaintune sweeps/wandb/distill.yaml, then the `wandb agent` line it prints.
# Each trial takes all of the agent's GPUs, and gets a directory of its own under runs/.
program: distill.py
method: bayes
metric: {name: eval/loss, goal: minimize}
command: [torchrun, --standalone, --nproc_per_node=gpu, "${program}", "${args}"]
parameters:
  wandb_project: {value: plaintune}
  model: {value: Qwen/Qwen2.5-0.5B-Instruct}
  teacher: {value: Qwen/Qwen2.5-7B-Instruct}
  lr: {distribution: log_uniform_values, min: 1.0e-6, max: 5.0e-5}
  group_size: {values: [1, 4]}
