/* What the driver is told of a model and a loss, and its state during a call. native.py declares the same structs.
 *
 * Arrays that change from call to call come in tables of pointers, and a slot is an index in one of those:
 *   patterns:   which entries the sparse parameters have
 *   data:       each size [samples], the columns, what the functions share between samples, and their prepared arrays
 *   splits:     for each sparse product, its uses as sparse.h wants them; optional
 *   parameters: each one's stored values, and then each product's wide rows or NULL (see sparse.h)
 *   gradients:  the flat vector, each product's wide rows or NULL, and then those of real inputs
 * An extent is a length: a number, or ~n for the size with the number n. */
#ifndef EBM_MODEL_H
#define EBM_MODEL_H

#include "../../backends/precision.h"
#include "../../inference/native_solver.h"
#include "function.h"
#include "oracle.h"

enum { NO_SLOT = -1 };

typedef struct {
  int64_t slot;               /* of its column; sparse features have three, for their starts, ids and scales */
  int64_t row_bytes;          /* 0 for sparse features */
  int64_t first_extent, rank; /* the extents that count a sample's rows */
  int64_t real_width;         /* the numbers in a row, if they are real; otherwise 0 */
  int64_t gradient_slot;
} Field;

typedef struct {
  int64_t start, size;          /* in the flat vector */
  int64_t run_length;           /* how many entries a `GradientSum` lists together */
  int64_t dense_size, key_slot; /* `key_slot` is for a sparse one that a function reads as a dense array */
} Parameter;

/* Sparse features times a parameter, which is seen as [features, width]. These are its slots in `patterns`, and then
 * those in `splits`. */
enum { FIRSTS, ENTRIES, COLUMNS, FORMS, WIDE_PLACES };
enum { WIDE_STARTS, WIDE_ROWS, WIDE_SCALES, SINGLE_STARTS, PLACES, SINGLES, SINGLE_SCALES, SPLIT_ARRAYS };
typedef struct {
  int64_t field, parameter, width, step, stride, wide_count, first_slot;
} Product;

/* The energy's extra tables follow its terms, and are described as terms too. The rules for float64 judge only those
 * that have been rounded. */
enum { TERM_TABLE, EXTRA_TABLE, UNROUNDED_EXTRA_TABLE };
typedef struct {
  int64_t kind, arity, is_shared, may_overflow, first_variable;
  int64_t is_weighted; /* its function gives a shared table and then a weight for each instance */
  int64_t stencil_loops; /* if not 0, its function gives a stencil in place of the list of its instances */
  int64_t varies;        /* it reads real variables, so its table has an axis of points after that of the instances */
} Term;

/* A generated unit, with the addresses of its passes; 0 for one that it lacks. */
typedef struct {
  uint64_t forward, at, slopes, backward;
  int64_t first_term, term_count, index_count, first_shared, first_product;
  int64_t first_prepared, prepared_count; /* each has two slots in `data`: its bytes, and each sample's first byte */
  int64_t first_layer;
} Function;

/* One function's tables, times a number, as a part of a problem. */
typedef struct {
  int64_t problem, function;
  double scale;
} Part;

typedef struct {
  int64_t problem, over;
  double beta, sharpness; /* `sharpness` is beta times the largest scale of a part */
} Query;

typedef struct {
  int64_t size_count, field_count, variable_count, parameter_count, product_count;
  int64_t function_count; /* the energy's comes first, and a loss's formula last */
  int64_t measure;        /* the number of the solver's own function, or NO_SLOT */
  int64_t form;           /* likewise, of the closed form's; it runs only if the solver asks */
  int64_t real_count;     /* of the real variables, if the solver chooses their values; otherwise 0 */
  int64_t sequence;       /* the field of an output that is a sequence, or NO_SLOT */
  int64_t term_count, part_count, problem_count, query_count;
  int64_t group_rows; /* how many rows of samples fill the cache */
  int64_t labels;     /* the most values that a variable has; a session adds those that sizes give */
  const uint64_t *settings; /* of the solver */
  const uint64_t *layers;   /* see function.h */
  const int64_t *extents, *term_variables, *term_lags;
  const int64_t *reals; /* each real variable's field */
  const Field *fields;
  const Variable *variables;
  const Parameter *parameters;
  const Product *products;
  const Term *terms;
  const Function *functions;
  const Part *parts;
  const Query *queries;
} Model;

/* Consecutive samples. */
typedef struct {
  int64_t first, stop;
} Span;

typedef struct {
  Oracle oracle; /* first, so that its functions can find the rest */
  Model model;
  void *const *patterns, *const *data, *const *splits, *const *parameters, *const *gradients;
  int64_t count, **starts; /* the samples; and by field, each one's first row */
  GradientSum *gradient;
  real *real_results; /* see `ebm_query` */
  List *lists; /* see native_solver.h */
  Routing routing; /* likewise */
  real **wide_sums; /* by product: the session's own wide rows for a gradient, or NULL until it needs them */

  jmp_buf failure;
  Scratch lasting, for_group; /* until the session ends, and until the next group */
  Scratch *scratch;           /* the latter */

  /* The group at hand. */
  Group group;
  const Span *spans;
  int64_t span_count;
  const real **dense_parameters;
  Variable *variables; /* each with the most values that it has in the group */
  Layout layout;
  Frame *frames;           /* by function */
  Table *tables;           /* by term */
  TableSummary *summaries; /* by term */
} Session;

#endif
