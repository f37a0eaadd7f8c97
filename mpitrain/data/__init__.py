"""The corpus, the plan of each batch, and the loaders that fill it."""
