"""Jobs that were written down before anyone looked at what the compiler makes of them."""
