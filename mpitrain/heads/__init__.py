"""The losses on the embeddings, one `Head` in each file, and the objective that weighs them."""
