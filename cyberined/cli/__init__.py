"""Thin commands, and the views. Each command imports what it needs, so that `--help` is quick."""
