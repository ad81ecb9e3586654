"""Where the programs of a job run: in bubblewrap with a network of their own, or unconfined."""
