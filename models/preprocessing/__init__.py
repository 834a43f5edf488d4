"""Denoising, registration, resampling and bias correction of anatomical volumes."""
