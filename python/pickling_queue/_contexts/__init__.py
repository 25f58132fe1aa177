"""Contexts, their pools, and what the standard executor does differently with one."""
