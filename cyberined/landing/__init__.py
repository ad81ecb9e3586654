"""Bringing a result onto its target."""
