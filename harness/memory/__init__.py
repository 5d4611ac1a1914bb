"""What agents remember: the user's profile and their own notes, and the tool that changes them."""
