"""The process that runs program code. It imports nothing of the host or the harness."""
