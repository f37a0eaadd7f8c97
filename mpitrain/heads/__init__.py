"""The two heads, and the objective that weighs them."""
