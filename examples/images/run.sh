#!/usr/bin/env bash
# Teaches a 256M vision-language model to sort shapes by their colour, on a CPU. Run it from the project's root.
set -euo pipefail
here=examples/images out=${1:-runs/images}
small='{"do_image_splitting": false, "size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}'

python $here/shapes.py "$out"
python sft.py --model HuggingFaceTB/SmolVLM-256M-Instruct --image-args "$small" \
    --data "$out/train.jsonl" --run-dir "$out/sft" --lora-rank 8 --lora-alpha 8 --lr 1e-3 --lr-schedule constant \
    --batch-size 8 --epochs 8 --eval-size 16 --eval-every 32 --save-every 0

# The export has those --image-args. A model that cannot see scores 0.25.
python -m sweeps.generate --model "$out/sft" --data "$out/test.jsonl" --out "$out/samples.jsonl" \
    --temperature 0 --max-new-tokens 4
python -m sweeps.score --reward $here/shapes.py:right_bin --data "$out/samples.jsonl" --out "$out/scores.jsonl"
