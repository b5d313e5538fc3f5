# yaml-language-server: $schema=schema.json
# The first day of a ranker with large tables. It needs the [parquet] extra. docs/tables.md is its guide.
train: examples.ranking:train
params: {day: 1, clicks: runs/clicks}
workers:
  count: 2
checkpoint:
  url: ../runs/ranking-1
  every: 10
  changed_rows: true
