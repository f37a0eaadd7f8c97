"""Using a trained model: its folder, extraction, the Python API and export."""
