# The shipped bundle gre-moled. docs/benchmarks.md describes the data folder.
out: ../runs/gre-moled
workers: 1

simulate:
  protocol: gre-moled
  samples: 2500
  templates: ../data/ms-raw
  heads: 8

train:
  mapping:
    start_from: gre-moled-sage
    steps: 2000
