# Train:   shardpoint run run.yaml
# Resume:  the same command, after Ctrl-C or a crash, also with --set workers.count=3
train: train:train            # module:function, beside this file
params:                       # the function's keyword arguments
  learning_rate: 3.0e-3
steps: 300
workers:
  count: 2
checkpoint:
  url: runs/first             # or s3://bucket/runs/first
  every: 100                  # steps, or a duration such as 10m
  keep: {last: 3}
