"""Spares aider a quarter of its start, as what its imports make is never garbage."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
