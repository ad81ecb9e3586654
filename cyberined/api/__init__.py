"""`Client`, which every front end calls, and the operations behind it."""
