# mqmoled has no shipped weights, since its timings are unconfirmed. docs/benchmarks.md describes the data folder.
out: ../runs/mqmoled
workers: 1

simulate:
  protocol: mqmoled
  samples: 600
  templates: ../data/ms-raw
  heads: 8

train:
  mapping:
    steps: 500
