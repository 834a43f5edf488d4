"""The names of the files in a training run's scratch folder."""

CHECKPOINT = "checkpoint.safetensors"
PROGRESS = "progress.json"
"""It holds the share of the budget that is spent."""
TABLE = "training.tsv"
EVENTS = "tensorboard/events.out.tfevents.quickmri"
WEIGHTS = "weights.safetensors"
PICTURE = "samples.jpg"
RESULT = "result.json"

SCRATCH_FILES = (CHECKPOINT, PROGRESS, TABLE, EVENTS, WEIGHTS, PICTURE, RESULT, "error.json")
"""All that training may have written there. Only release 0.1 wrote the last."""
