# The model for raw k-space, which takes about two hours on one core. docs/benchmarks.md describes the data folder.
out: ../runs/t2-raw
workers: 1

train:
  raw:
    cohort: [../data/ms-raw, ../data/ms-1mm]
    participant_label: ["01", "03", "07", "19", "26"] # Subject 12 is kept for the benchmark.
    label_maps: ../data/label-maps
    validation_subjects: 1
    batch: 6
    minutes: 125
