"""Finding settings: in files, and in what a project looks like."""
