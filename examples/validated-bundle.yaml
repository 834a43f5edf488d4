# From your own protocol to a bundle in results/mapping/model, scored on heads that it was not trained on.
out: results

simulate:
  protocol: my-protocol.yaml
  samples: 5000

train:
  mapping:
    minutes: 30

evaluate:
