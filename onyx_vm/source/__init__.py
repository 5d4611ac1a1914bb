"""Program text: finding it, and refusing what the sandbox would not run."""
