"""Decoding, resampling and synthetic voices."""
