/* The arguments of a generated recurrence's entry points, which driver.h defines. native.py declares the same. */
#ifndef EBM_JOB_H
#define EBM_JOB_H

typedef struct {
  int64_t samples, count;
  const int64_t *order;   /* [count]: the samples of this call, with like sizes side by side */
  const int64_t *numbers; /* [samples, NUMBERS] */
  const int64_t *firsts;  /* [OPERANDS, samples]: where each sample's part starts */
  void *const *operands;
  double beta;
  const double *agreed; /* [samples]: the mistakes of the derivations that count */
  real *kept;           /* the states of as many groups as fit, from the inside pass for the outside one */
  int64_t kept_size;
  const double *unerring; /* [samples], with EBM_WRONG: the errors of a derivation that is not wrong */
  double *values;         /* [samples], for the outside pass to set as the inside one would; or null */
} Job;

/* Where the way back writes its derivations. */
typedef struct {
  int64_t ranks;
  const uint64_t *seeds; /* [samples, ranks] */
  const int64_t *starts; /* [samples * ranks + 1]: each derivation's slot among the records */
  int32_t *records;
  int64_t *lengths; /* [samples, ranks] */
  double *values;   /* [samples] */
  double *energies; /* [samples, ranks] */
} Slots;

#endif
