"""Working with a repository on another machine, through git alone."""
