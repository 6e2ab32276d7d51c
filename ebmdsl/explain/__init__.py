"""Understanding a model: why it gave an answer, what its factors believe, and what it has learned."""
