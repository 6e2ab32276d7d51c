"""From `.ebm` source to a generated module: syntax, semantics, the IR, and code generation."""
