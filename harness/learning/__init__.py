"""The passes that turn transcripts into memory and skills, and then tidy both."""
