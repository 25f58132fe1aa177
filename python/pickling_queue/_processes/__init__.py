"""Contexts and processes, and how a new process gets its arguments."""
