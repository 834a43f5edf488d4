# Train both methods, then apply both models. Relative paths are from this file's folder.
out: results
cohort: training-cohort

simulate:
  protocol: my-protocol.yaml
  samples: 5000
  nonidealities:
    b0_hz: [-100, 100]

train:
  recon:
    minutes: 30
  mapping:
    minutes: 30

infer:
  cohort: fast-cohort
