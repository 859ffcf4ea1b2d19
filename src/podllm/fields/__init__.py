"""Reading named values that a user wrote: text, flags, casts, and hints for misspelt names."""
