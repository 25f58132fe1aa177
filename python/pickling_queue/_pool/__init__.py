"""`Executor`, and the joblib backend on it.

    submit -> Driver.send -> engine -> queue of jobs    -> worker.serve
    Future <- Driver thread <- engine <- queue of results <-/

The *engine* is Rust's, and is the one that its own pool runs on. It knows which worker has which
job, enforces timeouts, and decides what is tried again. It pickles nothing and starts nothing.

The `Driver` does those two things for it. `send` pickles a job and gives it to the engine. Its
thread asks the engine for events: it starts workers, reaps them, and hands each result to the
job's `Future`, or to the `Mapping` that the job belongs to.
"""
