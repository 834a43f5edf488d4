# The next weights of gre-moled, after recipes/gre-moled-sage.yaml.
# docs/benchmarks.md describes the data folder.
out: ../runs/gre-moled
workers: 1

simulate:
  protocol: gre-moled
  samples: 4000
  templates: ../data/ms-raw
  label_maps: ../data/label-maps
  heads: 4

train:
  mapping:
    start_from: ../runs/gre-moled-sage/mapping
    minutes: 25
