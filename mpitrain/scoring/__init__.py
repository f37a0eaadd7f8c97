"""From embeddings to scores and metrics. Nothing here imports TensorFlow."""
