"""A change of variables for the parameters, under which training behaves as it would on standardised data.

Take `w * x + b`, where x has the mean 1000 and the deviation 10. Gradient methods crawl on it, since w and b have very
different curvatures and are almost collinear. The usual cure is to train `u * (x - 1000) / 10 + c` instead. That is the
same model, with `w = u / 10` and `b = c - 100 * u`. So the data can stay as it is: the optimiser steps in (u, c), and a
linear map gives (w, b).

The files, in the order of the work:

- `monomials.py` multiplies the model's expressions out.
- `forms.py` finds in those which weights multiply which data, with their biases and regression targets.
- `measure.py` evaluates that data on some samples, which gives design matrices.
- `columns.py` standardises one design matrix.
- `builder.py` assembles those results into one map for all parameters; `indexing.py` locates their entries for it.
- `coordinates.py` is that map, as the optimisers use it.

`standardise.py` runs these steps.
"""
