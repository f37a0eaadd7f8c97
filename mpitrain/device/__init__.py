"""Starting TensorFlow; the processor, the GPUs and their memory."""
