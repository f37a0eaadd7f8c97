"""Speaker embeddings trained over MPI."""

__version__ = "0.1.0"
