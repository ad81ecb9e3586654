"""Looking over all that a run needs."""
