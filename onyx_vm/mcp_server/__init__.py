"""Onyx as an MCP server. The caller is another agent, and gets no more than the command line gave."""
