"""One module per agent: how to call it, and how to read it."""
