"""Running a program: parameters, blocks of samples, the objective and the trained file."""
