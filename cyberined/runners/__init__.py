"""The test runners: recognising them, and reading their results for each test."""
