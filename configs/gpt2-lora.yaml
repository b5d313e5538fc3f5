# yaml-language-server: $schema=schema.json
# Fine-tunes distilbert/distilgpt2 on raw text, with keras-hub and LoRA. Fetch the model first: make gpt2
# It has no steps, as the function's epochs end the run.
train: examples.gpt2_lora:train
params: {epochs: 2}
workers:
  count: 2
checkpoint:
  url: ../runs/gpt2-lora
  every: 1m
  keep: {last: 2, best: {metric: val_loss}}
