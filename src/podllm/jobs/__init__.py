"""What a job means: its input, its chunks and its errors."""
