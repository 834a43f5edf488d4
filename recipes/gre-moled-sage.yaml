# The next weights of gre-moled-sage. docs/benchmarks.md describes the data folder.
out: ../runs/gre-moled-sage
workers: 1

simulate:
  protocol: gre-moled-sage
  samples: 8000
  templates: ../data/ms-raw
  label_maps: ../data/label-maps
  heads: 4

train:
  mapping:
    minutes: 60
