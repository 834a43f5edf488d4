# A bundle for sage-moled. docs/benchmarks.md describes the data folder.
out: ../runs/sage-moled
workers: 1

simulate:
  protocol: sage-moled
  samples: 10000
  templates: ../data/ms-raw
  label_maps: ../data/label-maps
  heads: 4

train:
  mapping:
    minutes: 120
    refinement_steps: 60
