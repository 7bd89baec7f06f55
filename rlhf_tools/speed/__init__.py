"""What goes beneath the forward pass of a model, and tuning of the process. Only rounding changes."""
