"""The web page: a board of all runs, and a place to review them. It holds no state."""
