"""From a table of logged steps to episodes. DuckDB reads, converts and sorts the rows."""
