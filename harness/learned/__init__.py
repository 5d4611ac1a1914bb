"""What was learned, as files: where they live, and the one way that they change."""
