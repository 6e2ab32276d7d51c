/* Going back through the buckets one configuration at a time: the best one, random ones, and the marginals of
 * pairs (agrees so far, has differed). */
#ifndef EBM_EXACT_WALKS_H
#define EBM_EXACT_WALKS_H

#include "exact_passes.h"
#include "../../../backends/semiring.h"

typedef struct {
  double agrees, differs;
} Pair;

/* Energies stay in double here. The semiring, which works in `real`, sees only their differences. */
INLINE double soft_least_of_two(double a, double b, real beta) {
  double least = a < b ? a : b;
  return least == INFINITY ? least : least + soft_pair(0, fabs(a - b), beta);
}

/* Turn energies into shares of `mass`; for beta = inf the first least one takes all. */
static void share_out(double *energies, int64_t count, double mass, real beta) {
  int64_t best = 0;
  for (int64_t n = 1; n < count; n++) best = energies[n] < energies[best] ? n : best;
  double least = energies[best], sum = 0;
  for (int64_t n = 0; n < count; n++)
    sum += energies[n] = beta == INF || least == INFINITY ? n == best : odds_of(energies[n] - least, 0, beta);
  for (int64_t n = 0; n < count; n++) energies[n] *= mass / sum;
}

INLINE int64_t separator_entry(const Run *run, const Bucket *bucket, const int32_t *labels) {
  int64_t entry = 0;
  for (int64_t axis = 0; axis < bucket->width; axis++)
    entry = entry * run->counts[bucket->lists[axis]] + labels[run->first + bucket->lists[axis]];
  return entry;
}

INLINE Pair child_pair(const Run *run, const Bucket *bucket, int64_t n, const int32_t *labels) {
  const Bucket *child = bucket_of(run->plan, children_of(bucket)[n]);
  const real *entry = message_of(run, child) + separator_entry(run, child, labels);
  return (Pair){entry[0], run->layers == 2 ? entry[child->size] : INFINITY};
}

/* The product of the bucket's tables, with its variable set to `value`. `before` takes the product up to each child. */
static Pair product_at(const Run *run, const Bucket *bucket, int64_t value, int32_t *labels, Pair *before) {
  const Graphs *graphs = run->graphs;
  Pair product = {0, INFINITY};
  if (bucket->variable >= 0) {
    labels[run->first + bucket->variable] = value;
    product.agrees =
        (double)graphs->energies[graphs->value_starts[run->first + bucket->variable] + value] / bucket->pieces;
    for (int64_t n = 0; n < bucket->factor_count; n++)
      product.agrees += factor_energy(graphs, run->first_factor + factors_of(bucket)[n], labels);
  }
  for (int64_t n = 0; n < bucket->child_count; n++) {
    Pair child = child_pair(run, bucket, n, labels);
    if (before) before[n] = product;
    if (run->layers == 2) {
      double either = soft_least_of_two(child.agrees, child.differs, run->beta);
      product.differs = soft_least_of_two(product.agrees + child.differs, product.differs + either, run->beta);
    }
    product.agrees += child.agrees;
  }
  return product;
}

/* Shares the mass of a product among its children, in place of `before`. */
static void share_among_children(const Run *run, const Bucket *bucket, const int32_t *labels, Pair *before, Pair mass) {
  for (int64_t n = bucket->child_count; n--;) {
    Pair child = child_pair(run, bucket, n, labels), rest = before[n];
    double ways[] = {rest.agrees + child.differs, rest.differs + child.agrees, rest.differs + child.differs};
    share_out(ways, 3, mass.differs, run->beta);
    before[n] = (Pair){mass.agrees + ways[1], ways[0] + ways[2]};
    mass = (Pair){mass.agrees + ways[0], ways[1] + ways[2]};
  }
}

/* Room for the masses of each value, in both layers of its product, then for `product_at`. */
static double *scalars_for(Run *run, const Bucket *bucket) {
  return AT_LEAST(&run->arena, &run->scalars, double, 3 * values_of(run, bucket) + 2 * bucket->child_count);
}

/* Given the separator's labels and `mass`, fills `shares`: for each value, the mass that agrees throughout; then for
 * each value, the mass that first differs here, and the mass that has differed before. */
static void share_among_values(const Run *run, const Bucket *bucket, int32_t *labels, Pair mass, double *shares) {
  int64_t values = values_of(run, bucket);
  for (int64_t x = 0; x < values; x++) {
    Pair product = product_at(run, bucket, x, labels, NULL);
    int differs = differs_from_avoided(run, bucket, x);
    shares[x] = differs ? INFINITY : product.agrees;
    shares[values + 2 * x] = differs ? product.agrees : INFINITY;
    shares[values + 2 * x + 1] = product.differs;
  }
  share_out(shares, values, mass.agrees, run->beta);
  share_out(shares + values, 2 * values, mass.differs, run->beta);
}

INLINE Pair mass_of_value(const double *shares, int64_t values, int64_t x) {
  return (Pair){shares[x] + shares[values + 2 * x], shares[values + 2 * x + 1]};
}

static void start_from_fixed(const Run *run, int32_t *labels) {
  for (int64_t v = run->first; v < run->graphs->starts[run->sample + 1]; v++)
    labels[v] = run->question->fixed[v] < 0 ? 0 : run->question->fixed[v];
}

static void pass_back_pairs(Run *run, const Bucket *bucket, int32_t *labels, double weight, const Gradient *gradient) {
  const Graphs *graphs = run->graphs;
  int64_t values = values_of(run, bucket);
  double *shares = scalars_for(run, bucket), scale = 1 / total_mass(run, bucket);
  Pair *children = (Pair *)(shares + 3 * values);
  real *masses = open_masses(run, bucket), *own = message_of(run, bucket);
  if (bucket->variable < 0) start_from_fixed(run, labels); /* the root comes first, and factors read fixed labels */
  for (int64_t entry = 0; entry < bucket->size; entry++) {
    leave_if_stopped(&run->arena, 256 * values);
    for (int64_t axis = bucket->width, rest = entry; axis--; rest /= run->counts[bucket->lists[axis]])
      labels[run->first + bucket->lists[axis]] = rest % run->counts[bucket->lists[axis]];
    share_among_values(run, bucket, labels, (Pair){own[entry] * scale, own[bucket->size + entry] * scale}, shares);
    for (int64_t x = 0; x < values; x++) {
      Pair mass = mass_of_value(shares, values, x);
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
static void trace_back_pairs(Run *run, int32_t *labels) {
  int8_t *has_differed = AT_LEAST(&run->arena, &run->layer_of, int8_t, run->plan->bucket_count);
  has_differed[run->plan->bucket_count - 1] = 1;
  double beta = run->beta;
  run->beta = INFINITY; /* variables that were summed out come last, and their labels mean nothing */
  for (int64_t b = run->plan->bucket_count; b--;) {
    const Bucket *bucket = bucket_of(run->plan, b);
    int64_t values = values_of(run, bucket), x = 0;
    double *shares = scalars_for(run, bucket);
    Pair *children = (Pair *)(shares + 3 * values), mass;
    share_among_values(run, bucket, labels, (Pair){!has_differed[b], has_differed[b]}, shares);
    while (mass = mass_of_value(shares, values, x), mass.agrees + mass.differs == 0) x++;
    product_at(run, bucket, x, labels, children);
    share_among_children(run, bucket, labels, children, mass);
    for (int64_t n = 0; n < bucket->child_count; n++) has_differed[children_of(bucket)[n]] = children[n].differs > 0;
  }
  run->beta = beta;
}

/* Each variable takes its best value given those eliminated after it; or, with a seed, a random one. */
static void trace_back(Run *run, const uint64_t *seed, int32_t *labels) {
  for (int64_t b = run->plan->bucket_count - 2; b >= 0; b -= bucket_of(run->plan, b)->pieces) {
    const Bucket *bucket = bucket_of(run->plan, b);
    int64_t values = values_of(run, bucket), chosen = 0;
    leave_if_stopped(&run->arena, 64 * values);
    double *shares = scalars_for(run, bucket), left = seed ? uniform(*seed, bucket->variable) : 0;
    for (int64_t x = 0; x < values; x++) {
      shares[x] = 0;
      for (int64_t piece = 0; piece < bucket->pieces; piece++)
        shares[x] += product_at(run, bucket_of(run->plan, b - piece), x, labels, NULL).agrees;
    }
    share_out(shares, values, 1, seed ? run->beta : INFINITY);
    for (int64_t x = 0; x < values && left >= 0; x++)
      if (shares[x] > 0) chosen = x, left -= shares[x];
    labels[run->first + bucket->variable] = chosen;
  }
}

#endif
