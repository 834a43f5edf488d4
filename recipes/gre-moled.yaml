# The shipped bundle gre-moled. docs/benchmarks.md describes the data folder.
out: ../runs/gre-moled
workers: 1

simulate:
  protocol: gre-moled
  samples: 3500
  templates: ../data/ms-raw
  heads: 8

train:
  mapping:
    steps: 3500
