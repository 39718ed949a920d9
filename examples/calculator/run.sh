#!/usr/bin/env bash
# Teaches a 135M model to use a calculator, on a CPU. Run it from the project's root.
set -euo pipefail
here=examples/calculator out=${1:-runs/calculator}

python $here/calculator.py "$out"
python sft.py --model HuggingFaceTB/SmolLM2-135M-Instruct --chat-template $here/template.jinja \
    --data "$out/chats.jsonl" --run-dir "$out/sft" --batch-size 8 --lr 2e-4 --eval-size 0 --save-every 0
python grpo.py --model "$out/sft/model" --tools $here/calculator.py:calculate --reward math \
    --data "$out/sums.jsonl" --run-dir "$out/grpo" --batch-size 4 --max-steps 8 --lr 2e-5 \
    --max-new-tokens 96 --max-turns 3 --eval-size 32 --eval-samples 2 --save-every 0
