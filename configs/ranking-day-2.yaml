# yaml-language-server: $schema=schema.json
# The day after ranking.yaml, with new ids and on more workers.
train: examples.ranking:train
params: {day: 2, clicks: runs/clicks}
workers:
  count: 3
init_from:
  url: ../runs/ranking-1
  include: [model, model/optimizer]
  grow: true
checkpoint:
  url: ../runs/ranking-2
  every: 10
  changed_rows: true
