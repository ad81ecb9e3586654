"""A run as it is kept in git, and the recorded steps that it is built from."""
