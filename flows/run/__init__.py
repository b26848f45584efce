"""The Prefect flows, and how they carry an experiment's stages out."""
