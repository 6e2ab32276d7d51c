"""Names, types and index ranges: from the syntax tree to the checked factor graph."""
