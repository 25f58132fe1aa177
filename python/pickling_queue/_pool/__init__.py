"""`Executor` with its futures and maps, and the joblib backend on it."""
