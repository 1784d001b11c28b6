"""From positions in an epoch to filled blobs, on threads, in order.

`schedule` says which positions make each batch, and `order` which records they hold. `reader` is
the parsers' work and `transformer` the transformers'. `workers` has every thread and queue, and
`pipeline` keeps them ahead of the consumer.
"""
