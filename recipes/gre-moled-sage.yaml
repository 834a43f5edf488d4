# The shipped bundle gre-moled-sage. docs/benchmarks.md describes the data folder.
out: ../runs/gre-moled-sage
workers: 1

simulate:
  protocol: gre-moled-sage
  samples: 5000
  templates: ../data/ms-raw
  heads: 8

train:
  mapping:
    steps: 5000
