"""One Prefect task per stage, and the cache policy. Nothing here is public."""

__all__: list[str] = []
