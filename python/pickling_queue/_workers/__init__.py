"""What every pool of workers runs on: `Executor`, `ctx.Pool`, the joblib backend and the loader.

    a job -> snapshot -> Dispatcher -> engine -> queue of jobs    -> worker.serve
    owner <- the Dispatcher's thread <- engine <- queue of results <-/

The *engine* is Rust's, and is the one that its own pool runs on. It knows which worker has which
job, enforces timeouts, and decides what is tried again. It pickles nothing and starts nothing.

A `Driver` does those two things for it. It gives the engine messages, and asks it for events: it
starts workers through a *launcher*, reaps them, and hands each result to the job's *owner*, such as
a future. A `Dispatcher` is a driver that does that on a thread. It also keeps the snapshots of the
jobs that the engine has no room for yet.
"""
