/* The recurrence of models/rna.ebm as plain loops. The state (i, j) is the bases from i to just before j. */
#include <math.h>
#include <stdlib.h>

#define AT(i, j) ((i) * (n + 1) + (j))
#define HAIRPIN 3

static void trace(int n, const int *base, const float *pairing, float loose, const float *v, int i, int j, int *mate) {
  for (; i < j; i++) {
    mate[i] = i;
    if (v[AT(i, j)] == v[AT(i + 1, j)] + loose) continue;
    int k = i + HAIRPIN + 1;
    while (v[AT(i, j)] != v[AT(i + 1, k)] + pairing[4 * base[i] + base[k]] + v[AT(k + 1, j)]) k++;
    mate[i] = k, mate[k] = i;
    trace(n, base, pairing, loose, v, i + 1, k, mate);
    i = k;
  }
}

/* The least energy, and each base's mate in a fold that has it. */
double best(int n, const int *base, const float *pairing, float loose, int *mate) {
  float *v = calloc((n + 1) * (n + 1), sizeof *v);
  for (int i = n - 1; i >= 0; i--)
    for (int j = i + 1; j <= n; j++) {
      float least = v[AT(i + 1, j)] + loose;
      for (int k = i + HAIRPIN + 1; k < j; k++) {
        const float energy = v[AT(i + 1, k)] + pairing[4 * base[i] + base[k]] + v[AT(k + 1, j)];
        least = energy < least ? energy : least;
      }
      v[AT(i, j)] = least;
    }
  trace(n, base, pairing, loose, v, 0, n, mate);
  const double energy = v[AT(0, n)];
  return free(v), energy;
}

/* Adds the probability of each base's mate to zeros [n, n]. It multiplies probabilities in double, with no exp in a
 * loop. So that they stay in range, each base takes the factor exp(shift), which the caller has to guess. */
void marginals(int n, const int *base, const float *pairing, float loose, double shift, double *out) {
  double *z = calloc((n + 1) * (n + 1), sizeof *z), *outside = calloc((n + 1) * (n + 1), sizeof *z);
  double alone = exp(shift - loose), paired[16];
  for (int pair = 0; pair < 16; pair++) paired[pair] = exp(2 * shift - pairing[pair]);
  for (int i = n; i >= 0; i--) {
    z[AT(i, i)] = 1;
    for (int j = i + 1; j <= n; j++) {
      double sum = z[AT(i + 1, j)] * alone;
      for (int k = i + HAIRPIN + 1; k < j; k++) sum += z[AT(i + 1, k)] * paired[4 * base[i] + base[k]] * z[AT(k + 1, j)];
      z[AT(i, j)] = sum;
    }
  }
  outside[AT(0, n)] = 1 / z[AT(0, n)];
  for (int i = 0; i < n; i++)
    for (int j = n; j > i; j--) {
      const double own = outside[AT(i, j)];
      outside[AT(i + 1, j)] += own * alone, out[i * n + i] += own * alone * z[AT(i + 1, j)];
      for (int k = i + HAIRPIN + 1; k < j; k++) {
        const double weight = own * paired[4 * base[i] + base[k]];
        outside[AT(i + 1, k)] += weight * z[AT(k + 1, j)], outside[AT(k + 1, j)] += weight * z[AT(i + 1, k)];
        out[i * n + k] += weight * z[AT(i + 1, k)] * z[AT(k + 1, j)];
      }
    }
  for (int i = 0; i < n; i++)
    for (int k = i + 1; k < n; k++) out[k * n + i] = out[i * n + k];
  free(z), free(outside);
}
