# Apply shipped bundles to whatever is new in a cohort.
out: s3://results/study
cohort: s3://scans/study

infer:
  model: [t2-8x]
