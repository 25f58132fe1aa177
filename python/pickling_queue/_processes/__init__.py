"""Processes, how a new one gets its arguments, and the templates that workers are forked from."""
