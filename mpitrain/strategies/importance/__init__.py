"""Importance sampling: gradient norms of single utterances, and batches drawn by them."""
