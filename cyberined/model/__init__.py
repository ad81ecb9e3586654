"""Requests, plans, runs, verdicts and settings as values. Nothing here does I/O."""
