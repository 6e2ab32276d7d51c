/* Going back through the buckets after elimination, one configuration at a time: decoding the best one, drawing random
 * ones, and the marginals of two-layer messages.
 *
 * Two layers exclude the `avoided` labels: `agrees` is for the configurations that match them so far, and `differs` for
 * the rest. A bucket's separator is the scope of its message, a product adds energies, and a mass is a probability. */
#ifndef EBM_EXACT_TRACEBACK_H
#define EBM_EXACT_TRACEBACK_H

#include "exact_passes.h"
#include "../../../backends/semiring.h"

typedef struct {
  double agrees, differs;
} Layers;

/* Energies stay in double here. The semiring, which works in `real`, sees only their differences. */
INLINE double soft_min_double(double a, double b, real beta) {
  double minimum = a < b ? a : b;
  return minimum == INFINITY ? minimum : minimum + soft_min(0, fabs(a - b), beta);
}

/* Replaces energies with probabilities that add up to `mass`. For beta = inf, the first minimum takes all. */
static void softmax(double *energies, int64_t count, double mass, real beta) {
  int64_t best = 0;
  for (int64_t n = 1; n < count; n++) best = energies[n] < energies[best] ? n : best;
  double minimum = energies[best], sum = 0;
  for (int64_t n = 0; n < count; n++)
    sum += energies[n] = beta == INF || minimum == INFINITY ? n == best : boltzmann(energies[n] - minimum, 0, beta);
  for (int64_t n = 0; n < count; n++) energies[n] *= mass / sum;
}

/* The index in the bucket's message of the separator's labels. */
INLINE int64_t separator_entry(const Elimination *run, const Bucket *bucket, const int32_t *labels) {
  int64_t entry = 0;
  for (int64_t axis = 0; axis < bucket->width; axis++)
    entry = entry * run->counts[bucket->lists[axis]] + labels[run->first + bucket->lists[axis]];
  return entry;
}

INLINE Layers child_layers(const Elimination *run, const Bucket *bucket, int64_t n, const int32_t *labels) {
  const Bucket *child = bucket_of(run->plan, children_of(bucket)[n]);
  const real *entry = message_of(run, child) + separator_entry(run, child, labels);
  return (Layers){entry[0], run->layers == 2 ? entry[child->size] : INFINITY};
}

/* The semiring product of the bucket's tables, with its variable set to `value`. `before`, unless it is NULL, takes the
 * partial product before each child. */
static Layers product_at(const Elimination *run, const Bucket *bucket, int64_t value, int32_t *labels, Layers *before) {
  const Graphs *graphs = run->graphs;
  Layers product = {0, INFINITY};
  if (bucket->variable >= 0) {
    labels[run->first + bucket->variable] = value;
    product.agrees =
        (double)graphs->energies[graphs->value_starts[run->first + bucket->variable] + value] / bucket->mini_buckets;
    for (int64_t n = 0; n < bucket->factor_count; n++)
      product.agrees += factor_energy(graphs, run->first_factor + factors_of(bucket)[n], labels);
  }
  for (int64_t n = 0; n < bucket->child_count; n++) {
    Layers child = child_layers(run, bucket, n, labels);
    if (before) before[n] = product;
    if (run->layers == 2) {
      double either = soft_min_double(child.agrees, child.differs, run->beta);
      product.differs = soft_min_double(product.agrees + child.differs, product.differs + either, run->beta);
    }
    product.agrees += child.agrees;
  }
  return product;
}

/* Divides the probability `mass` of a product among its children's layers. The results overwrite `before`. */
static void share_among_children(const Elimination *run, const Bucket *bucket, const int32_t *labels, Layers *before,
                                 Layers mass) {
  for (int64_t n = bucket->child_count; n--;) {
    Layers child = child_layers(run, bucket, n, labels), rest = before[n];
    double cases[] = {rest.agrees + child.differs, rest.differs + child.agrees, rest.differs + child.differs};
    softmax(cases, 3, mass.differs, run->beta);
    before[n] = (Layers){mass.agrees + cases[1], cases[0] + cases[2]};
    mass = (Layers){mass.agrees + cases[0], cases[1] + cases[2]};
  }
}

/* Workspace: three probabilities for each value, and then `before` for `product_at`. */
static double *scalars_for(Elimination *run, const Bucket *bucket) {
  return RESERVE(&run->arena, &run->scalars, double, 3 * values_of(run, bucket) + 2 * bucket->child_count);
}

/* Given the separator's labels and `mass`, fills `shares`: for each value, the mass that agrees throughout; then for
 * each value, the mass that first differs here, and the mass that has differed before. */
static void share_among_values(const Elimination *run, const Bucket *bucket, int32_t *labels, Layers mass,
                               double *shares) {
  int64_t values = values_of(run, bucket);
  for (int64_t x = 0; x < values; x++) {
    Layers product = product_at(run, bucket, x, labels, NULL);
    int differs = differs_from_avoided(run, bucket, x);
    shares[x] = differs ? INFINITY : product.agrees;
    shares[values + 2 * x] = differs ? product.agrees : INFINITY;
    shares[values + 2 * x + 1] = product.differs;
  }
  softmax(shares, values, mass.agrees, run->beta);
  softmax(shares + values, 2 * values, mass.differs, run->beta);
}

INLINE Layers mass_of_value(const double *shares, int64_t values, int64_t x) {
  return (Layers){shares[x] + shares[values + 2 * x], shares[values + 2 * x + 1]};
}

static void start_from_fixed(const Elimination *run, int32_t *labels) {
  for (int64_t v = run->first; v < run->graphs->starts[run->sample + 1]; v++)
    labels[v] = run->question->fixed[v] < 0 ? 0 : run->question->fixed[v];
}

/* `pass_back_bucket` for two layers. */
static void pass_back_two_layers(Elimination *run, const Bucket *bucket, int32_t *labels, double weight,
                                 const Gradient *gradient) {
  const Graphs *graphs = run->graphs;
  int64_t values = values_of(run, bucket);
  double *shares = scalars_for(run, bucket), scale = 1 / mass_sum(run, bucket);
  Layers *children = (Layers *)(shares + 3 * values);
  real *masses = open_masses(run, bucket), *marginals = message_of(run, bucket);
  if (bucket->variable < 0) start_from_fixed(run, labels); /* the root comes first, and factors read fixed labels */
  for (int64_t entry = 0; entry < bucket->size; entry++) {
    leave_if_stopped(&run->arena, 256 * values);
    for (int64_t axis = bucket->width, rest = entry; axis--; rest /= run->counts[bucket->lists[axis]])
      labels[run->first + bucket->lists[axis]] = rest % run->counts[bucket->lists[axis]];
    share_among_values(run, bucket, labels, (Layers){marginals[entry] * scale, marginals[bucket->size + entry] * scale},
                       shares);
    for (int64_t x = 0; x < values; x++) {
      Layers mass = mass_of_value(shares, values, x);
      double both = weight * (mass.agrees + mass.differs);
      if (both == 0) continue;
      product_at(run, bucket, x, labels, children);
      share_among_children(run, bucket, labels, children, mass);
      real *to = masses;
      for (int64_t n = 0; n < bucket->child_count; n++) {
        const Bucket *child = bucket_of(run->plan, children_of(bucket)[n]);
        int64_t at = separator_entry(run, child, labels);
        to[at] += children[n].agrees, to[child->size + at] += children[n].differs;
        to += 2 * child->size;
      }
      if (bucket->variable < 0) continue;
      gradient->energies[graphs->value_starts[run->first + bucket->variable] + x] += both;
      for (int64_t n = 0; n < bucket->factor_count; n++) {
        int64_t f = run->first_factor + factors_of(bucket)[n];
        add_mass(graphs, gradient, f, entry_of(graphs, f, labels), both);
      }
    }
  }
  close_masses(run, bucket);
}

/* The best configuration that differs from the avoided labels. */
static void trace_back_two_layers(Elimination *run, int32_t *labels) {
  int8_t *has_differed = RESERVE(&run->arena, &run->layer_of, int8_t, run->plan->bucket_count);
  has_differed[run->plan->bucket_count - 1] = 1;
  double beta = run->beta;
  run->beta = INFINITY; /* variables that were summed out come last, and their labels mean nothing */
  for (int64_t b = run->plan->bucket_count; b--;) {
    const Bucket *bucket = bucket_of(run->plan, b);
    int64_t values = values_of(run, bucket), x = 0;
    double *shares = scalars_for(run, bucket);
    Layers *children = (Layers *)(shares + 3 * values), mass;
    share_among_values(run, bucket, labels, (Layers){!has_differed[b], has_differed[b]}, shares);
    while (mass = mass_of_value(shares, values, x), mass.agrees + mass.differs == 0) x++;
    product_at(run, bucket, x, labels, children);
    share_among_children(run, bucket, labels, children, mass);
    for (int64_t n = 0; n < bucket->child_count; n++) has_differed[children_of(bucket)[n]] = children[n].differs > 0;
  }
  run->beta = beta;
}

/* The best labels, where exact_wide.h has kept choices in place of messages. */
static void trace_back_choices(const Elimination *run, int32_t *labels) {
  for (int64_t b = run->plan->bucket_count - 2; b >= 0; b--) {
    const Bucket *bucket = bucket_of(run->plan, b);
    labels[run->first + bucket->variable] = chosen_value(run, bucket, separator_entry(run, bucket, labels));
  }
}

/* Each variable takes its best value given those eliminated after it; or, with a seed, a random one. */
static void trace_back(Elimination *run, const uint64_t *seed, int32_t *labels) {
  for (int64_t b = run->plan->bucket_count - 2; b >= 0; b -= bucket_of(run->plan, b)->mini_buckets) {
    const Bucket *bucket = bucket_of(run->plan, b);
    int64_t values = values_of(run, bucket), chosen = 0;
    leave_if_stopped(&run->arena, 64 * values);
    double *shares = scalars_for(run, bucket), left = seed ? uniform(*seed, bucket->variable) : 0;
    for (int64_t x = 0; x < values; x++) {
      shares[x] = 0;
      for (int64_t mini_bucket = 0; mini_bucket < bucket->mini_buckets; mini_bucket++)
        shares[x] += product_at(run, bucket_of(run->plan, b - mini_bucket), x, labels, NULL).agrees;
    }
    softmax(shares, values, 1, seed ? run->beta : INFINITY);
    for (int64_t x = 0; x < values && left >= 0; x++)
      if (shares[x] > 0) chosen = x, left -= shares[x];
    labels[run->first + bucket->variable] = chosen;
  }
}

#endif
