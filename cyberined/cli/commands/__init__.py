"""Each command converts its arguments, calls one operation and prints what came of it."""
