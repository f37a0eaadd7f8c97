"""What a run looks like afterwards: timing tables, traces and the HTML page. No TensorFlow, no MPI."""
