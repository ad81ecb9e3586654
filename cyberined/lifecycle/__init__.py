"""A run from its request to its verdict: admit, run, finish."""
