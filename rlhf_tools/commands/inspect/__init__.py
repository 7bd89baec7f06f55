"""rlhf-inspect: one page about a run."""
