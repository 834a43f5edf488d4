# The shipped bundle se-moled. docs/benchmarks.md describes the data folder.
out: ../runs/se-moled
workers: 1

simulate:
  protocol: se-moled
  samples: 5000
  templates: ../data/ms-raw
  heads: 8

train:
  mapping:
    steps: 4000
