"""The language of loops: nests of scalar expressions, how to vectorise them, and their renderer for C and CUDA."""
