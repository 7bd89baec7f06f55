"""The commands, and in `extras` what the training scripts can do without."""
