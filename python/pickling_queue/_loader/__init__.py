"""`DataLoader`. Its files need torch, but for `caching`, `install`, `report` and a few small ones.

    loader -> Run -> History -> Epoch -> Workers -> the pool's engine -> worker -> Maker
                                  |                                                  |
    the loop <------ Transfers <--/ <------------------ a Reply for each job --------/

Iterating over the `loader` has its `run` begin an `epoch`, from where its `history` says: one of an
`indexed` dataset, or of a stream (`streaming`). The epoch keeps a `Task` for each batch that is
under way, and sends a job for it to the `workers`. In a `worker`, one of the `makers` or a
`shard_reader` loads and collates the samples. If a worker dies or hangs, the engine sends the job
again. `transfers` copies the next batches to a device meanwhile. The loop's own thread drives the
engine, whenever it asks for a batch.

A batch can be made again exactly because of `seeds` for an indexed dataset, and because of
`checksums` and `conditions` for a stream. `states` has the stored format. `adoption` turns the
loaders that a framework makes into ours, and `frameworks` mends how those resume. `cache` is a
dataset for any loader, and `sameness` guards it. With `num_workers="auto"`, a `tuned` epoch
measures, and the `tuner` decides within a `budget`.
"""
