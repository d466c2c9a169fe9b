"""A dataset with indices. An epoch starts anywhere, since a sampler can be run forward without reading a sample."""
