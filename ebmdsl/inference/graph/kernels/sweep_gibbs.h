/* Gibbs sampling (Geman and Geman 1984) on `s->labels`, with local fields.
 *
 * A variable's local field is its energy for each label, given the other variables. The fields are stored, and a
 * variable that changes updates those of its neighbours. So a visit that changes nothing, as most do, reads no factor.
 *
 * A `Row` has a number for each label. A `visit_to_` function handles one range of variables, and `sweep_in_waves` runs
 * it over a sample, on several threads if the sample has `waves`. Variables of one wave may share a neighbour. */
#ifndef EBM_SWEEP_GIBBS_H
#define EBM_SWEEP_GIBBS_H

#include "sweep_local.h"
#include "../../../backends/random.h"

/* A field that has held a large energy keeps its rounding error. These limit beta times that energy: for rows, and for
 * the fields of spins, which are in double. */
#define MOST_ADDED (EBM_DOUBLE ? 1e9 : 1e3)
#define MOST_SPIN_FIELD 1e9
#define SWEEPS_BETWEEN_REFRESHES 32 /* of all rows, so that those errors do not add up */

typedef struct {
  double beta, largest_beta, penalty;
  uint64_t seed;
  int64_t counter; /* of the random number for variable 0 */
  const uint8_t *bytes; /* for spins: the first byte of each random number, from that of variable `first` on */
  int64_t first;
  int may_add; /* whether a variable may add to its neighbours' fields; if not, it marks them as stale */
} GibbsSettings;

/* After variable v has left the label `old`. A finite pair adds the difference of two rows of its table. */
INLINE void update_neighbours(Sweeper *s, int64_t v, int32_t old, const GibbsSettings *settings) {
  EACH_EDGE(edge, v) {
    const Factor *factor = &s->factors[edge->factor];
    const Table *table = &s->tables[factor->table];
    if (settings->may_add && edge->other >= 0 && !table->has_inf &&
        settings->largest_beta * fabs(factor->weight) * table->range < MOST_ADDED) {
      int64_t count = s->counts[edge->other];
      const real *rows = rows_towards(table, 1 - edge->position);
      const real *added = rows + s->labels[v] * count, *removed = rows + old * count;
      EACH_VECTOR(n) {
        int64_t first = n * LANES;
        vec difference = load_first(added + first, count - first) - load_first(removed + first, count - first);
        s->fields[edge->other].vectors[n] += factor->weight * difference;
      }
    } else {
      mark_stale(s, edge);
    }
  }
}

/* Returns the change of the energy as the sum. */
static Totals visit_to_draw(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  const GibbsSettings draws = *(const GibbsSettings *)settings;
  Totals totals = {0};
  EACH_VISITED(v) {
    Row *field = &s->fields[v], probabilities;
    if (s->is_stale[v]) local_energies(s, v, draws.penalty, field);
    row_softmax(&probabilities, field, 1, draws.beta);
    double left = uniform_by_byte(draws.seed, draws.counter + v);
    int32_t old = s->labels[v], label = old;
    for (int32_t k = 0; k < s->counts[v] && left >= 0; k++)
      if (probabilities.at[k] > 0) label = k, left -= probabilities.at[k];
    if (label != old) {
      s->labels[v] = label, totals.sum += (double)field->at[label] - field->at[old];
      update_neighbours(s, v, old, &draws);
    }
    s->is_stale[v] = 0;
  }
  return totals;
}

/* Samples whose variables are binary, and whose factors are finite pairs. A field is then one number, the energy of
 * label 1 less that of label 0: the variable's bias, plus the couplings to its neighbours that have label 1.
 *
 * Biases and couplings are rounded to multiples of one power of two, so that their sums are exact. A field thus never
 * drifts, and is the same whether it is updated or summed afresh. */
struct Spins {
  double *biases, *fields;
  double *couplings; /* this and `neighbours` are laid out like the edges */
  int32_t *neighbours;
  int32_t *order, *wave_ends; /* the variables wave by wave; and at the place where each wave starts, its end */
  uint8_t *bytes;             /* workspace: the first 8 bits of a sweep's random numbers */
  double *largest;            /* for each sample, a bound on its finite fields; inf if it has no spins, 0 if unknown */
  double logits[257];         /* of 0, 1 / 256 and so on */
};

static Spins *new_spins(Sweeper *s) {
  Arena *arena = &s->arena;
  Spins *spins = ALLOC(arena, Spins, 1);
  spins->biases = ALLOC(arena, double, s->variables), spins->fields = ALLOC(arena, double, s->variables);
  spins->couplings = ALLOC(arena, double, s->slots), spins->neighbours = ALLOC(arena, int32_t, s->slots);
  spins->order = ALLOC(arena, int32_t, s->variables), spins->wave_ends = ALLOC(arena, int32_t, s->variables);
  spins->largest = ALLOC(arena, double, s->graphs.samples);
  spins->bytes = ALLOC(arena, uint8_t, s->variables + 16);
  for (int n = 0; n <= 256; n++) spins->logits[n] = log(n) - log(256 - n);
  return spins;
}

static int has_spins(const Sweeper *s, int64_t sample) {
  EACH_VARIABLE(v) if (s->counts[v] > 2) return 0;
  EACH_FACTOR(factor) if (s->tables[factor->table].arity > 2 || s->tables[factor->table].has_inf) return 0;
  return 1;
}

/* Fills in the sample's biases and couplings, and returns a bound on its finite fields. */
static double find_couplings(const Sweeper *s, int64_t sample, Spins *spins) {
  double largest = DBL_MIN;
  EACH_VARIABLE(v) {
    double bias = (double)s->unary[v].at[1] - s->unary[v].at[0], magnitude = isfinite(bias) ? fabs(bias) : 0;
    int64_t at = s->edge_starts[v], count = s->counts[v];
    EACH_EDGE(edge, v) {
      const Factor *factor = &s->factors[edge->factor];
      const real *first = rows_towards(&s->tables[factor->table], edge->position);
      const real *last = first + (s->counts[edge->other] - 1) * count;
      double at_0 = factor->weight * ((double)first[count - 1] - first[0]);
      double at_1 = factor->weight * ((double)last[count - 1] - last[0]);
      bias += at_0, magnitude += fabs(at_0) + fabs(at_1 - at_0);
      spins->neighbours[at] = edge->other, spins->couplings[at++] = at_1 - at_0;
    }
    spins->biases[v] = bias;
    if (!(magnitude <= largest)) largest = magnitude < INFINITY ? magnitude : INFINITY;
  }
  double quantum = fmax(ldexp(1, ilogb(fmin(largest, DBL_MAX)) - 50), DBL_MIN);
  EACH_VARIABLE(v) {
    spins->biases[v] = rint(spins->biases[v] / quantum) * quantum;
    for (int64_t at = s->edge_starts[v]; at < s->edge_starts[v + 1]; at++)
      spins->couplings[at] = rint(spins->couplings[at] / quantum) * quantum;
  }
  return largest;
}

static void order_by_wave(Sweeper *s, int64_t sample, Spins *spins) {
  int64_t first = s->graphs.starts[sample], count = s->graphs.starts[sample + 1] - first;
  int32_t *wave_of = RESERVE(&s->arena, &s->wave_numbers, int32_t, 2 * count), *cursors = wave_of + count;
  int64_t waves = number_waves(s, sample, wave_of, memset(cursors, 0, count * sizeof *cursors));
  for (int64_t wave = 0, start = first; wave < waves; start = spins->wave_ends[start], wave++)
    spins->wave_ends[start] = start + cursors[wave], cursors[wave] = start;
  EACH_VARIABLE(v) spins->order[cursors[wave_of[v - first]]++] = v;
}

/* Whether the sample can be swept as spins at this beta. */
static int prepare_spins(Sweeper *s, int64_t sample, double beta) {
  if (!(s->spins && s->spins->largest[sample])) {
    int fits = has_spins(s, sample);
    if (!fits && !s->spins) return 0;
    if (!s->spins) s->spins = new_spins(s);
    s->spins->largest[sample] = fits ? find_couplings(s, sample, s->spins) : INFINITY;
    if (fits) order_by_wave(s, sample, s->spins);
  }
  return beta * s->spins->largest[sample] < MOST_SPIN_FIELD;
}

INLINE double summed_field(const Sweeper *s, const Spins *spins, int64_t v) {
  double field = spins->biases[v];
  for (int64_t at = s->edge_starts[v]; at < s->edge_starts[v + 1]; at++)
    field += spins->couplings[at] * s->labels[spins->neighbours[at]];
  return field;
}

/* Draws the first bytes of the sweep's random numbers. Returns that of the sample's first variable. */
static const uint8_t *draw_bytes(const Sweeper *s, int64_t sample, const GibbsSettings *draws) {
  uint64_t first = draws->counter + s->graphs.starts[sample], end = draws->counter + s->graphs.starts[sample + 1];
  uint8_t *bytes = s->spins->bytes;
  for (uint64_t word = first / 8; 8 * word < end; word++, bytes += 8) {
    uint64_t bits = leading_bytes(draws->seed, word);
    UNROLL for (int n = 0; n < 8; n++) bytes[n] = bits >> 8 * n;
  }
  return s->spins->bytes + first % 8;
}

/* A spin takes label 1 if the logit of its random number exceeds beta times its field. So it flips if that logit,
 * negated for label 1, exceeds the `rise` of beta times the energy. The number's first byte gives two bounds on that
 * logit, which nearly always decide. */
INLINE const double *logit_bounds(const Spins *spins, int64_t label, uint8_t byte) {
  return spins->logits + (uint8_t)(byte ^ -label);
}

INLINE int flips(const Spins *spins, int64_t label, double rise, uint8_t byte, uint64_t seed, uint64_t counter) {
  const double *bounds = logit_bounds(spins, label, byte);
  if (__builtin_expect((bounds[0] > rise) == (bounds[1] > rise), 1)) return bounds[0] > rise;
  double chance = uniform_by_byte(seed, counter);
  return (label ? -1 : 1) * log(chance / (1 - chance)) > rise;
}

/* For threads, which cannot update shared neighbours: each visit sums its own field. */
static Totals visit_to_draw_spins(Sweeper *restrict s, const void *settings, int64_t from, int64_t to, int step) {
  const GibbsSettings draws = *(const GibbsSettings *)settings;
  Totals totals = {0};
  EACH_VISITED(v) {
    double rise = (1 - 2 * s->labels[v]) * summed_field(s, s->spins, v);
    int is_flipped =
        flips(s->spins, s->labels[v], draws.beta * rise, draws.bytes[v - draws.first], draws.seed, draws.counter + v);
    s->labels[v] ^= is_flipped, totals.sum += is_flipped ? rise : 0;
  }
  return totals;
}

/* One sweep on the calling thread. Returns the change of the energy. No flip affects another of its wave, so a loop
 * with no branch to mispredict first marks the spins that may flip. */
static NOINLINE double sweep_spins(const Sweeper *s, int64_t sample, GibbsSettings draws) {
  const Spins *spins = s->spins;
  const double *couplings = spins->couplings, signed_betas[] = {draws.beta, -draws.beta}, signs[] = {1, -1};
  const int32_t *neighbours = spins->neighbours, *starts = s->edge_starts, *order = spins->order;
  double *fields = spins->fields, change = 0;
  int32_t *labels = s->labels;
  for (int64_t first = s->graphs.starts[sample], wave_end = first, stop; first < s->graphs.starts[sample + 1];
       first = stop) {
    if (first == wave_end) wave_end = spins->wave_ends[first];
    stop = first + 64 < wave_end ? first + 64 : wave_end;
    uint64_t marks = 0;
    for (int64_t place = stop; place-- > first;) {
      int64_t v = order[place], label = labels[v];
      const double *bounds = logit_bounds(spins, label, draws.bytes[v - draws.first]);
      marks = 2 * marks + (bounds[1] > signed_betas[label] * fields[v]);
    }
    for (; marks; marks &= marks - 1) {
      int64_t v = order[first + __builtin_ctzll(marks)], label = labels[v];
      double rise = signed_betas[label] * fields[v];
      if (!flips(spins, label, rise, draws.bytes[v - draws.first], draws.seed, draws.counter + v)) continue;
      double sign = signs[label];
      labels[v] = !label, change += sign * fields[v];
      for (int64_t at = starts[v], end = starts[v + 1]; at < end; at++) fields[neighbours[at]] += sign * couplings[at];
    }
  }
  return change;
}

/* Whether threads that sum each field afresh beat one thread that keeps the fields up to date. */
static int threads_repay_summing(const Sweeper *s, int64_t sample) {
  int64_t first = s->graphs.starts[sample], end = s->graphs.starts[sample + 1];
  int64_t workers = s->waves[sample] ? fmin(s->threads, s->waves[sample]->workers / LIGHT_VISIT_RATIO) : 0;
  return workers > 1 && 2 * workers * (end - first) >= s->edge_starts[end] - s->edge_starts[first];
}

/* The sweeps from number `first_sweep` on. Their `betas` lie `beta_step` apart, and the `changes` of the energy are
 * [sweeps, samples]. */
static void gibbs_sweeps(Sweeper *s, int64_t sample, const double *betas, int64_t beta_step, GibbsSettings draws,
                         int64_t first_sweep, int64_t sweeps, double *changes) {
  int64_t first = s->graphs.starts[sample], count = s->graphs.starts[sample + 1] - first;
  for (int64_t n = 0; n < (beta_step ? sweeps : 1); n++)
    draws.largest_beta = fmax(draws.largest_beta, betas[n * beta_step]);
  int is_spins = prepare_spins(s, sample, draws.largest_beta), is_summed = threads_repay_summing(s, sample);
  if (is_spins && !is_summed) EACH_VARIABLE(v) s->spins->fields[v] = summed_field(s, s->spins, v);
  if (!is_spins && !s->fields) s->fields = ALLOC(&s->arena, Row, s->variables);
  draws.first = first, draws.may_add = !s->waves[sample];
  for (int64_t n = 0; n < sweeps && !should_stop(count + s->edge_starts[first + count] - s->edge_starts[first]); n++) {
    draws.beta = betas[n * beta_step], draws.counter = (first_sweep + n) * count - first;
    if (is_spins) draws.bytes = draw_bytes(s, sample, &draws);
    else if (n % SWEEPS_BETWEEN_REFRESHES == 0) memset(s->is_stale + first, 1, count);
    double change = !is_spins   ? sweep_in_waves(s, sample, visit_to_draw, &draws, FORWARD, 0).sum
                    : is_summed ? sweep_in_waves(s, sample, visit_to_draw_spins, &draws, FORWARD, 1).sum
                                : sweep_spins(s, sample, draws);
    if (changes) changes[n * s->graphs.samples + sample] = change;
  }
}

#endif
