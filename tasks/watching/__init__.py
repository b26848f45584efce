"""See what a stage really reads, so that a hit can be checked. See docs/cache.md."""
