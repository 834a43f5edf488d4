"""Protocols from Pulseq files. x is the readout axis, y the phase axis and z the slice axis."""
