"""Charts: lattices whose arcs have several sources, or set the elements of outputs and latents."""
