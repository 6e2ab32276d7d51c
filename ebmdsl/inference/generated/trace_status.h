/* What the way back gives in place of a derivation's length, in C and CUDA; mirrors interface.py. */
enum { TRACE_IS_FULL = -1, TRACE_IS_LOST = -2 };
