"""rlhf-check: tests a changed copy of a script on a tiny model."""
