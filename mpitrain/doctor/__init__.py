"""`mpitrain doctor`: check the installation, and measure the links between ranks."""
