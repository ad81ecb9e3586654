"""Benchmarks, with stand-in agents of known length. `make bench` runs them."""
