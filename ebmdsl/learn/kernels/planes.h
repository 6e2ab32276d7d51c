/* The dual variables of block-coordinate Frank-Wolfe, and the steps on them. planes.py is the reference, and defines
 * the terms.
 *
 * A plane's slope is stored as its *tiles*: the aligned groups of four entries in which it is not all 0. That is
 * compact for sparse slopes, and as quick as a dense vector for dense ones. Each plane also keeps its dot products
 * with the block's older planes, so that the steps within a block touch no long vector. */
#include "minibatch.h"

enum { TILE = 4, MAX_PLANES = 32 };
typedef double tile __attribute__((vector_size(TILE * sizeof(double)), aligned(8), may_alias));
typedef real stored_tile __attribute__((vector_size(TILE * sizeof(real)), aligned(sizeof(real)), may_alias));
#define WIDENED(stored) __builtin_convertvector(stored, tile)

typedef struct Plane Plane;
struct Plane {
  Plane *newer;
  double offset, weight;
  int32_t tile_count, idle; /* `idle` counts the calls of `ebm_prune_planes` in a row that found it without weight */
  stored_tile *slope;
  int32_t *tiles;    /* the number of each tile within the point */
  double products[]; /* with each older plane, and then with itself */
};

typedef struct {
  int64_t blocks, capacity; /* a block holds at most `capacity` planes, which is at least 3 */
  Plane **oldest;           /* for each block, the start of its list, which is the floor */
  double *point;            /* padded to whole tiles */
  /* A slope under construction: its entries; the tiles in use, in order; and whether each is. All 0 between calls. */
  double *scratch;
  int32_t *scratch_tiles;
  int8_t *is_in_scratch;
} Planes;

/* One block's planes, oldest first, with their values at the point. */
typedef struct {
  int count, highest;
  Plane *planes[MAX_PLANES];
  double values[MAX_PLANES];
  int64_t tiles; /* in all */
} Block;

static double slope_times(const Plane *plane, const double *vector) {
  const tile *tiles = (const tile *)vector;
  tile sums[4] = {{0}};
  int32_t n = 0;
  for (; n + 4 <= plane->tile_count; n += 4)
    UNROLL for (int k = 0; k < 4; k++) sums[k] += WIDENED(plane->slope[n + k]) * tiles[plane->tiles[n + k]];
  for (; n < plane->tile_count; n++) sums[0] += WIDENED(plane->slope[n]) * tiles[plane->tiles[n]];
  tile sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

static void add_slope(const Plane *plane, double multiple, double *vector) {
  tile *tiles = (tile *)vector;
  const stored_tile *slope = plane->slope;
  const int32_t *numbers = plane->tiles, count = plane->tile_count;
  _Pragma("GCC unroll 4") for (int32_t n = 0; n < count; n++) tiles[numbers[n]] += multiple * WIDENED(slope[n]);
}

static void list_planes(const Planes *dual, int64_t number, Block *block) {
  block->count = block->tiles = 0;
  for (Plane *plane = dual->oldest[number]; plane; plane = plane->newer) {
    block->planes[block->count++] = plane;
    block->tiles += plane->tile_count;
  }
}

static void open_block(const Planes *dual, int64_t number, Block *block) {
  list_planes(dual, number, block);
  block->highest = 0;
  for (int n = 0; n < block->count; n++) {
    block->values[n] = block->planes[n]->offset + slope_times(block->planes[n], dual->point);
    if (block->values[n] > block->values[block->highest]) block->highest = n;
  }
}

static double mixture_value(const Block *block) {
  double value = 0;
  for (int n = 0; n < block->count; n++) value += block->planes[n]->weight * block->values[n];
  return value;
}

INLINE double product(const Block *block, int a, int b) {
  return a > b ? block->planes[a]->products[b] : block->planes[b]->products[a];
}

/* Pairwise steps within a block, and then one update of the point. Returns whether that moved. */
static int improve_block(const Planes *dual, Block *block) {
  double changes[MAX_PLANES], *values = block->values, tie = 0;
  int count = block->count, steps = 0;
  for (int n = 0; n < count; n++) {
    double resolution = n ? 1e-12 * fabs(block->planes[n]->offset) : 0;
    changes[n] = 0, tie = resolution > tie ? resolution : tie;
  }
  double enough = tie;
  for (; steps < 2 * count; steps++) {
    int best = 0, worst = -1;
    for (int n = 0; n < count; n++) {
      if (values[n] > values[best] + tie) best = n;
      if (block->planes[n]->weight > 0 && (worst < 0 || values[n] < values[worst] - tie)) worst = n;
    }
    double spread = worst < 0 ? 0 : values[best] - values[worst];
    if (!(spread > enough)) break;
    if (!steps) enough += 0.05 * spread;
    double curvature = product(block, best, best) + product(block, worst, worst) - 2 * product(block, best, worst);
    double amount = spread / (curvature > 1e-300 ? curvature : 1e-300);
    if (amount > block->planes[worst]->weight) amount = block->planes[worst]->weight;
    block->planes[best]->weight += amount, changes[best] += amount;
    block->planes[worst]->weight -= amount, changes[worst] -= amount;
    for (int n = 0; n < count; n++) values[n] -= amount * (product(block, n, best) - product(block, n, worst));
  }
  for (int n = 0; n < count; n++)
    if (changes[n] != 0) add_slope(block->planes[n], -changes[n], dual->point);
  return steps > 0;
}

/* Removes a plane other than the first. */
static void remove_plane(Block *block, int place) {
  block->planes[place - 1]->newer = block->planes[place]->newer;
  free(block->planes[place]);
  for (int n = place; n < block->count - 1; n++) {
    Plane *plane = block->planes[n] = block->planes[n + 1];
    block->values[n] = block->values[n + 1];
    memmove(plane->products + place, plane->products + place + 1, (n + 1 - place) * sizeof(double));
  }
  block->count--;
}

INLINE void use_tile(const Planes *dual, int32_t number, int32_t *tile_count) {
  dual->scratch_tiles[*tile_count] = number; /* it has one spare element, so that this needs no branch */
  *tile_count += !dual->is_in_scratch[number];
  dual->is_in_scratch[number] = 1;
}

/* Appends a plane with the slope in the scratch space, which it clears. Returns NULL if memory ran out. */
static Plane *append_plane(const Planes *dual, int64_t number, Block *block, int32_t tile_count) {
  size_t head = sizeof(Plane) + (block->count + 1) * sizeof(double);
  Plane *plane = malloc(head + tile_count * (sizeof(stored_tile) + sizeof(int32_t)));
  tile *scratch = (tile *)dual->scratch;
  if (plane) {
    stored_tile *slope = (stored_tile *)((char *)plane + head);
    *plane = (Plane){.slope = slope, .tiles = (int32_t *)(slope + tile_count)};
    for (int32_t n = 0; n < tile_count; n++) {
      int32_t at = dual->scratch_tiles[n];
      stored_tile rounded = __builtin_convertvector(scratch[at], stored_tile);
      scratch[at] = WIDENED(rounded);
      slope[plane->tile_count] = rounded, plane->tiles[plane->tile_count] = at;
      plane->tile_count += (rounded[0] != 0) | (rounded[1] != 0) | (rounded[2] != 0) | (rounded[3] != 0);
    }
    *(block->count ? &block->planes[block->count - 1]->newer : &dual->oldest[number]) = plane;
    block->planes[block->count++] = plane;
    for (int n = 0; n < block->count; n++) plane->products[n] = slope_times(block->planes[n], dual->scratch);
  }
  for (int32_t n = 0; n < tile_count; n++) {
    scratch[dual->scratch_tiles[n]] = (tile){0};
    dual->is_in_scratch[dual->scratch_tiles[n]] = 0;
  }
  return plane;
}

/* The plane of least weight, other than the first and `other`. */
static int lightest(const Block *block, int other) {
  int found = 0;
  for (int n = 1; n < block->count; n++)
    if (n != other && (!found || block->planes[n]->weight < block->planes[found]->weight)) found = n;
  return found;
}

/* If the block is full, drops a plane without weight, or else merges the two lightest into their weighted mean. */
static int make_space(const Planes *dual, int64_t number, Block *block) {
  if (block->count < dual->capacity) return EBM_OK;
  int first = lightest(block, 0), second = lightest(block, first);
  if (block->planes[first]->weight > 0) {
    double weight = block->planes[first]->weight + block->planes[second]->weight, offset = 0, value = 0;
    int32_t tile_count = 0;
    for (int n = 0; n < 2; n++) {
      const Plane *plane = block->planes[n ? second : first];
      double share = plane->weight / weight;
      offset += share * plane->offset, value += share * block->values[n ? second : first];
      add_slope(plane, share, dual->scratch);
      for (int32_t k = 0; k < plane->tile_count; k++) use_tile(dual, plane->tiles[k], &tile_count);
    }
    remove_plane(block, first > second ? first : second);
    remove_plane(block, first > second ? second : first);
    Plane *merged = append_plane(dual, number, block, tile_count);
    if (!merged) return EBM_NO_MEMORY;
    merged->offset = offset, merged->weight = weight, block->values[block->count - 1] = value;
  } else {
    remove_plane(block, first);
  }
  return EBM_OK;
}

/* Adds the plane that has this value at the point. Its slope at `entries[n]` is `slope[n]`, or if `is_whole`, that is
 * `slope[entries[n]]`. */
static int add_plane(const Planes *dual, int64_t number, Block *block, int64_t count, const int64_t *entries,
                     const real *slope, int is_whole, double value) {
  if (make_space(dual, number, block)) return EBM_NO_MEMORY;
  int32_t tile_count = 0;
  for (int64_t n = 0; n < count; n++) {
    dual->scratch[entries[n]] = slope[is_whole ? entries[n] : n];
    use_tile(dual, (uint64_t)entries[n] / TILE, &tile_count);
  }
  Plane *plane = append_plane(dual, number, block, tile_count);
  if (!plane) return EBM_NO_MEMORY;
  plane->offset = value - slope_times(plane, dual->point);
  block->values[block->count - 1] = value;
  return EBM_OK;
}

/* Appends to `entries`, from `count` on, all that the block's planes cover, unless `is_skipped`. Returns the count. */
static int64_t list_covered(const Planes *dual, const Block *block, int64_t length, const int8_t *is_skipped,
                            int64_t *entries, int64_t count) {
  int32_t tile_count = 0;
  for (int n = 0; n < block->count; n++)
    for (int32_t k = 0; k < block->planes[n]->tile_count; k++) use_tile(dual, block->planes[n]->tiles[k], &tile_count);
  for (int32_t n = 0; n < tile_count; n++) {
    int64_t first = (int64_t)dual->scratch_tiles[n] * TILE;
    dual->is_in_scratch[dual->scratch_tiles[n]] = 0;
    for (int64_t entry = first; entry < first + TILE && entry < length; entry++)
      if (!(is_skipped && is_skipped[entry])) entries[count++] = entry;
  }
  return count;
}

/* Sets the parameters to M times the point, where the block's steps may have changed that. */
static void update_parameters(const Planes *dual, const Block *block, const Model *model) {
  const Coordinates *map = &model->coordinates;
  int64_t count = list_covered(dual, block, model->entries, model->is_skipped, model->listed, model->always_listed);
  EACH_ENTRY(model->listed, count, model->parameters[entry] = map->units[entry] * dual->point[entry]);
  for (int64_t shear = 0; shear < map->shears; shear++) {
    double move = 0;
    for (int64_t n = map->source_starts[shear]; n < map->source_starts[shear + 1]; n++)
      move += map->coefficients[n] * dual->point[map->sources[n]];
    for (int64_t n = map->target_starts[shear]; n < map->target_starts[shear + 1]; n++)
      model->parameters[map->targets[n]] += move;
  }
  refresh_listed(model, count);
}

/* Asks the oracle for a block's highest plane, keeps it if it is above the others by `slack`, and steps. */
static int search_block(const Planes *dual, const Model *model, const Minibatches *minibatches, int64_t number,
                        double slack) {
  GradientSum gradient = {model->sums, model->marks, model->runs, 0};
  double value;
  int status = evaluate(model, minibatches, number, &gradient, &value);
  if (status) return status;
  Block block;
  open_block(dual, number, &block);
  if (value > block.values[block.highest] + slack) {
    int64_t count = list_entries(model, &gradient);
    if (count < 0) return EBM_DECLINED;
    to_coordinates(&model->coordinates, model->listed, count, model->sums);
    if (add_plane(dual, number, &block, count, model->listed, model->sums, 1, value)) return EBM_NO_MEMORY;
    EACH_ENTRY(model->listed, model->always_listed, model->sums[entry] = 0);
  }
  clear_runs(model, &gradient);
  if (improve_block(dual, &block)) update_parameters(dual, &block, model);
  return EBM_OK;
}

/* `search_block` on each of the blocks `order`. It stops before one that the oracle declines, and sets `*done`. */
int ebm_search_planes(const Planes *dual, const Model *model, const Minibatches *minibatches, int64_t count,
                      const int64_t *order, double slack, int64_t *done) {
  int status = EBM_OK;
  model->oracle->refresh(model->oracle, NULL, 0);
  for (*done = 0; *done < count && !should_stop(4096 + model->always_listed); ++*done)
    if ((status = search_block(dual, model, minibatches, order[*done], slack))) break;
  if (status) clear_gradient(model);
  return status == EBM_NO_MEMORY;
}

/* The same for a plane that the caller found. Lists in `covered` the `*covered_count` entries that may have moved. */
int ebm_offer_plane(const Planes *dual, int64_t number, int64_t count, const int64_t *entries, const real *slope,
                    double value, double slack, int64_t length, int64_t *covered, int64_t *covered_count) {
  Block block;
  open_block(dual, number, &block);
  if (value > block.values[block.highest] + slack && add_plane(dual, number, &block, count, entries, slope, 0, value))
    return EBM_NO_MEMORY;
  *covered_count = improve_block(dual, &block) ? list_covered(dual, &block, length, NULL, covered, 0) : 0;
  return EBM_OK;
}

/* Improves each of the blocks `order`. Sets its gap before that, or -1 if its only plane with weight is the highest. */
int ebm_improve_planes(const Planes *dual, int64_t count, const int64_t *order, double *gaps) {
  for (int64_t n = 0; n < count; n++) {
    if (n + 2 < count) __builtin_prefetch(dual->oldest[order[n + 2]]);
    if (n + 1 < count) __builtin_prefetch(dual->oldest[order[n + 1]]->newer);
    Block block;
    open_block(dual, order[n], &block);
    double gap = block.values[block.highest] - mixture_value(&block);
    int in_use = 0;
    for (int k = 0; k < block.count; k++) in_use += block.planes[k]->weight > 0;
    gaps[n] = improve_block(dual, &block) || in_use > 1 ? (gap > 0 ? gap : 0) : -1;
    if (should_stop(64 + 8 * block.tiles)) break;
  }
  return EBM_OK;
}

/* Drops the planes that have had no weight in over `patience` calls. Sets each block's weighted mean value. */
int ebm_prune_planes(const Planes *dual, int64_t patience, double *values) {
  for (int64_t number = 0; number < dual->blocks; number++) {
    Block block;
    open_block(dual, number, &block);
    values[number] = mixture_value(&block);
    for (int n = block.count - 1; n > 0; n--) {
      Plane *plane = block.planes[n];
      plane->idle = plane->weight > 0 ? 0 : plane->idle + 1;
      if (plane->idle > patience) remove_plane(&block, n);
    }
    if (should_stop(64 + 4 * block.tiles)) break;
  }
  return EBM_OK;
}

/* All planes, block by block, as `StoredPlanes` in planes.py describes them. */
typedef struct {
  int64_t *counts, *starts, *idle;
  double *offsets, *weights;
  int64_t *entries;
  real *slopes;
} StoredPlanes;

/* Sets `sizes` to the numbers of planes and of their entries. Unless `stored->counts` is NULL, also fills `stored`. */
int ebm_store_planes(const Planes *dual, const StoredPlanes *stored, int64_t *sizes) {
  int64_t planes = 0, entries = 0;
  for (int64_t number = 0; number < dual->blocks; number++) {
    int64_t first = planes;
    for (const Plane *plane = dual->oldest[number]; plane; plane = plane->newer, planes++) {
      for (int64_t n = 0; n < (int64_t)plane->tile_count * TILE; n++) {
        real slope = plane->slope[n / TILE][n % TILE];
        if (slope != 0 && stored->counts)
          stored->entries[entries] = (int64_t)plane->tiles[n / TILE] * TILE + n % TILE, stored->slopes[entries] = slope;
        entries += slope != 0;
      }
      if (!stored->counts) continue;
      stored->starts[planes + 1] = entries, stored->idle[planes] = plane->idle;
      stored->offsets[planes] = plane->offset, stored->weights[planes] = plane->weight;
    }
    if (stored->counts) stored->counts[number] = planes - first;
  }
  sizes[0] = planes, sizes[1] = entries;
  return EBM_OK;
}

int ebm_free_planes(const Planes *dual) {
  for (int64_t number = 0; number < dual->blocks; number++)
    for (Plane *plane; (plane = dual->oldest[number]); free(plane)) dual->oldest[number] = plane->newer;
  return EBM_OK;
}

/* Replaces all planes by the stored ones, which the caller has checked. */
int ebm_load_planes(const Planes *dual, const StoredPlanes *stored) {
  ebm_free_planes(dual);
  for (int64_t number = 0, at = 0; number < dual->blocks; number++) {
    Block block;
    for (block.count = 0; block.count < stored->counts[number]; at++) {
      int32_t tile_count = 0;
      for (int64_t n = stored->starts[at]; n < stored->starts[at + 1]; n++) {
        dual->scratch[stored->entries[n]] = stored->slopes[n];
        use_tile(dual, stored->entries[n] / TILE, &tile_count);
      }
      Plane *plane = append_plane(dual, number, &block, tile_count);
      if (!plane) return EBM_NO_MEMORY;
      plane->offset = stored->offsets[at], plane->weight = stored->weights[at], plane->idle = stored->idle[at];
    }
  }
  return EBM_OK;
}
