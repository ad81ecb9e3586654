"""The engines, which run agents. Each built-in CLI has a module of its name."""
