"""Preparing and isolating the place where a job works, and collecting its work."""
