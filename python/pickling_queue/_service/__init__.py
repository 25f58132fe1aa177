"""`Service`: an object in each of a pool's workers, whose methods are the jobs."""
