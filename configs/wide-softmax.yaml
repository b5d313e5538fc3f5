# yaml-language-server: $schema=schema.json
# A softmax over 100,000 classes, whose weights and slots are spread over the workers.
train: examples.wide_softmax:train
steps: 150
workers:
  count: 3
checkpoint:
  url: ../runs/wide-softmax
  every: 50
