"""Data that does not fit in memory: streamed from shards, or held by the workers of a Dask cluster."""
