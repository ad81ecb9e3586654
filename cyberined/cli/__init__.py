"""The command line, the receive hooks and the demo."""
