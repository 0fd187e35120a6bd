"""Run cases on providers, locally or on a Dask cluster, and build a record of each run."""
