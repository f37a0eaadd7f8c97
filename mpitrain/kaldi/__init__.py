"""Kaldi archives, tables and data directories."""
