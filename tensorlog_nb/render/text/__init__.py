"""Elements as plain or ANSI-colored text."""
