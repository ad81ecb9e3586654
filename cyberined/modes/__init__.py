"""Swarm, compete and fusion: each one function that reads top to bottom."""
