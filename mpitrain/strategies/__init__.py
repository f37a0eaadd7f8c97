"""How ranks divide a step."""
