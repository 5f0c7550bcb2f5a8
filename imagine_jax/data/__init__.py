"""The input pipeline: scanning files, splitting them, caching records and sampling batches."""
