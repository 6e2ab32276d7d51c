"""The language server, which gives editors the errors, types and plan of an `.ebm` file."""
