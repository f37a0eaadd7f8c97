"""How the ranks divide a step. Each strategy is a `Stepper`, which the one training loop drives."""
