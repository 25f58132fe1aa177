"""`Executor`, and the joblib backend on it.

    submit -> snapshot -> Dispatcher -> engine -> queue of jobs    -> worker.serve
    Future <- the Dispatcher's thread <- engine <- queue of results <-/

The *engine* is Rust's, and is the one that its own pool runs on. It knows which worker has which
job, enforces timeouts, and decides what is tried again. It pickles nothing and starts nothing.

A `Driver` does those two things for it. It gives the engine messages, and asks it for events: it
starts workers through a *launcher*, reaps them, and hands each result to the job's `Future`, or to
the `Mapping` that the job belongs to. An executor's driver is a `Dispatcher`, which does that on a
thread. It also keeps the snapshots of the jobs that the engine has no room for yet.
"""
