"""Runs of format 1, which releases 0.1 to 0.3 wrote."""
