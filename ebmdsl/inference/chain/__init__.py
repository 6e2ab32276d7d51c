"""The plans for discrete variables: chains, and graphs of any shape."""
