# A fine-tune that saves as it goes. If its pod dies, the cell goes on from its last checkpoint on another.
matrix:
  optim.lr: {from: 1e-5, to: 1e-3, factor: 10}
  seed: [1, 2]
env: {MODEL: distilbert/distilgpt2, STEPS: 2000}
files: [train.py]
setup: pip install --quiet transformers
run: python train.py "$MODEL" --lr "$optim_lr" --seed "$seed" --steps "$STEPS"
outputs: [metrics.json]
verify: python3 -c 'import json, sys; assert json.load(open(sys.argv[1]))["loss"] < 10' "$FLEETD_OUT/metrics.json"
timeout: 1h
pods: {provider: runpod, min_vram: 16GB, max: 3}
limits: {budget: 5}
