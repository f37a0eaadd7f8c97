"""Fitting a scorer and its calibration to labelled speakers, for `mpitrain adapt`."""
