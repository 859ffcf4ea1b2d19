"""OpenAI jobs: a call to one of vLLM's routes in, its body or its events out."""
