"""A tour of real runs on a sample repository."""
