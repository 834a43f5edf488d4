# The shipped bundle t2-8x. docs/benchmarks.md describes the data folder.
out: ../runs/t2-8x
workers: 1

train:
  recon:
    cohort: [../data/ms-raw, ../data/ms-1mm]
    steps: 30000
    validation_subjects: 0 # Six subjects are too few to spare one. Another site's exam is the test.
