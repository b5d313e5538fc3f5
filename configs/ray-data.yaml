# yaml-language-server: $schema=schema.json
# A classifier that Ray Data feeds. It needs the [ray-data] extra, and resumes in the middle of an epoch.
train: examples.ray_data:train
workers:
  count: 2
checkpoint:
  url: ../runs/ray-data
  every: 1m
