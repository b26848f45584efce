"""What each kind of stage computes, in a worker."""
