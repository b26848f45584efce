"""Record what a stage really reads, so that a hit can be checked. See docs/cache.md.

`stage_setup` starts it. `hooks` and `import_graph` report all that the process opens and imports.
`watcher` logs what can affect the result, and asks `call_stack` whose code did it. When the stage
ends, `tasks/cache.py` stores that log with the output.
"""
