# The next weights of se-moled. docs/benchmarks.md describes the data folder.
out: ../runs/se-moled
workers: 1

simulate:
  protocol: se-moled
  samples: 8000
  templates: ../data/ms-raw
  label_maps: ../data/label-maps
  heads: 4

train:
  mapping:
    minutes: 45
