"""Shared memory as the user sees it: sharing on purpose, `SharedList`, limits and figures."""
