"""Speed beside the tools that users would otherwise pick. Run `python -m benchmarks DATA_FOLDER`."""
