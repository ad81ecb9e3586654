"""From a task to chunks, lanes and an order of work."""
