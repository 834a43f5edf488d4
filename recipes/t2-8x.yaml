# The shipped bundle t2-8x. docs/benchmarks.md describes the data folder.
out: ../runs/t2-8x
workers: 1

train:
  recon:
    cohort: [../data/ms-raw, ../data/ms-1mm]
    participant_label: ["01", "03", "07", "26"] # Subjects 12 and 19 are test data.
    label_maps: ../data/label-maps # The last four choose the checkpoint.
    validation_subjects: 0
    minutes: 124.2
    batch: 6
    learning_rate: 0.0012
