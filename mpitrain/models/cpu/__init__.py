"""Convolutions that are tuned for CPUs."""
