"""Reading named values that a user wrote: casts, and hints for misspelt names."""
