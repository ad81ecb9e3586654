"""The seeded fault test. See docs/measurements.md."""
