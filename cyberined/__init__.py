"""Hand a task to coding agents and get back a checked merge."""
