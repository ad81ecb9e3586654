"""A scripted model on loopback, which speaks the protocols of the agent CLIs."""
