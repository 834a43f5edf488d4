"""Mathematics on arrays. Images are [readout, phase, slice]; units are SI."""
