"""The HTML page that compares runs. No TensorFlow, no MPI."""
