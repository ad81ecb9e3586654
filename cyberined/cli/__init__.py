"""Thin commands, and the views. Each command imports what it needs, so that `--help` is quick."""

import gc

# Imports make much that lives on and little garbage, so collecting often would only cost time.
gc.set_threshold(100_000)
