# lm-evaluation-harness: each model on each task, with that task's own number of shots.
matrix:
  model: [Qwen/Qwen3-1.7B, Qwen/Qwen3-4B, Qwen/Qwen3-8B]
  task:
    - {name: hellaswag, shots: 10}
    - {name: arc_challenge, shots: 25}
    - {name: gsm8k, shots: 5}
setup: pip install --quiet 'lm-eval[hf]==0.4.13'
# Without this, lm-eval would run on the CPU of a pod whose GPU is dead.
check: python -c 'import torch; torch.ones(1).cuda()'
affinity: model
prepare: hf download "$model"
run: >
  lm-eval run --model hf --model_args "pretrained=$model,dtype=bfloat16" --batch_size auto
  --tasks "$task_name" --num_fewshot "$task_shots" --output_path "$FLEETD_OUT"
metrics: lm-eval
pods: {provider: runpod, gpu: [A40, L40S], max: 3}
limits: {budget: 10}
