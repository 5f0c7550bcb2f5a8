"""The versioned files that this package stores: workdirs, models and the cache."""
