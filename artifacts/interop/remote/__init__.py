"""Sources and destinations that are URLs or archives."""
