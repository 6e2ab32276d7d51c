"""The `ebmdsl` command line: a module for each command, and the groups of options that they share."""
