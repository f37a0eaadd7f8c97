"""The networks, written once against `Layers`, and the tuned layers that train them."""
