"""Finding out whether work is any good: the check, the judge and the review."""
