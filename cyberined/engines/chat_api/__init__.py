"""The `api:` engine: cyberine's own agent, over any OpenAI-compatible endpoint."""
