"""The workspace, and the files that stages leave in it."""
