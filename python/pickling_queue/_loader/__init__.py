"""`DataLoader`. Its files need torch, but for this one and `report`.

    loader -> History -> Epoch -> Workers -> the pool's engine -> worker -> Maker
                           |                                                  |
    the loop <- Transfers <-/ <------------------ a Reply for each job -------/

Iterating over the `loader` has its `history` begin an `epoch`: one of an `indexed` dataset, or of a
stream (`streaming`). The epoch keeps a `Task` for each batch that is under way, and sends a job for
it to the `workers`. In a `worker`, one of the `makers` loads and collates the samples. If a worker
dies, the epoch sends the job again. `transfers` copies the next batches to a device meanwhile.

The loop's own thread drives the engine, whenever it asks for a batch. So a worker is never forked
while the loop is inside torch and holds one of its locks.
"""
