"""Where a job or a check runs."""
