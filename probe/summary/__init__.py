"""One tensor to its statistics, sketch and digest: the same function on every device and code path."""
