"""Objects to messages and back, and the reducers that say how."""
