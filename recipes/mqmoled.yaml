# A bundle for mqmoled. docs/benchmarks.md describes the data folder.
out: ../runs/mqmoled
workers: 1

simulate:
  protocol: mqmoled
  samples: 6000
  templates: ../data/ms-raw
  label_maps: ../data/label-maps
  heads: 4

train:
  mapping:
    minutes: 60
    refinement_steps: 60
