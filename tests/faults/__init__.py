"""The seeded fault test. See docs/fault-test.md."""
