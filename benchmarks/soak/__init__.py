"""`make soak`: a long run of a real worker under faults."""
