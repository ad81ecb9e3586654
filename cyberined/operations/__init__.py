"""What can be done with a run, for the CLI and the daemon alike."""
