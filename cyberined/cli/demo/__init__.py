"""Real runs on a sample repository, with scripted agents."""
