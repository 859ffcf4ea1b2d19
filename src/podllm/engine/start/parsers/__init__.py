"""Works out a model's tool and reasoning parsers from its own files."""
