"""The rlhf-* commands, and load_run. Only these modules may import a script."""
