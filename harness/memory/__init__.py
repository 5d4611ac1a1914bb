"""What agents remember, and the history of every change to it."""
