"""How runs look: as JSON, as tables, and while they are under way."""
