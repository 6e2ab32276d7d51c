"""Running the recurrences that the compiler generates for lattices and charts."""
