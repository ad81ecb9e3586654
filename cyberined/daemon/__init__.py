"""The daemon: it watches repositories, claims requests and drives runs."""
