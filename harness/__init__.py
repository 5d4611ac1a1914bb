"""One agent: its loop, session, providers, tools and confinement. Knows nothing of programs."""
