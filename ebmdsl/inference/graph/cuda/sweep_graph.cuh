/* Graphs as `Layout` in sweep_layout.py numbers them, and the walk over their variables. */
#ifndef EBM_SWEEP_GRAPH_CUH
#define EBM_SWEEP_GRAPH_CUH

#include "sweep_rows.cuh"

/* Without the 1, the compiler spills registers to make room for more blocks. */
#define SWEEP_KERNEL KERNEL __launch_bounds__(EBM_MOST_THREADS, 1)

/* A variable's place in a factor. Mirrors `Layout.edges`. */
struct alignas(16) Edge {
  i32 row;              /* of its message */
  i32 other, other_row; /* the other end of a pair, or else -1 */
  i32 factor, table, position, has_earlier, has_later;
};

struct Graph {
  i64 variables, slots;
  const i32 *counts, *edge_starts;
  const Edge *edges;
  const i64 *slot_starts;
  const i32 *slot_variables, *slot_rows;
  const Table *tables;
  const real *energies, *weights; /* the weights are null where all are 1 */
  Rows own;                       /* clamped, and less their least entry */
};

/* A kernel cannot take a struct, so it takes the members. The appearances are those of `Messages`. */
#define GRAPH_PARAMETERS                                                                                          \
  i64 variables, i64 slots, const i32 *__restrict__ counts, const i32 *__restrict__ edge_starts,                  \
      const i32 *__restrict__ edges, const i64 *__restrict__ slot_starts, const i32 *__restrict__ slot_variables, \
      const i32 *__restrict__ slot_rows, const i64 *__restrict__ tables, const real *__restrict__ energies,       \
      const real *__restrict__ weights, real *__restrict__ own, const real *__restrict__ appearances
#define THE_GRAPH                                                                                               \
  Graph{variables, slots, counts, edge_starts, (const Edge *)edges, slot_starts, slot_variables, slot_rows, \
        (const Table *)tables, energies, weights, {own, variables}}

INLINE real weight_of(const Graph &graph, i64 factor) { return graph.weights ? graph.weights[factor] : 1; }

template <class Visit> INLINE void each_edge(const Graph &graph, i32 v, Visit visit) {
  for (i32 at = graph.edge_starts[v], end = graph.edge_starts[v + 1]; at < end; at++) {
    Edge edge = graph.edges[at];
    visit(edge);
  }
}

/* One launch of `Stages` in sweep_stages.py: some stages of each sample, which has `blocks` blocks. */
struct Walk {
  const i64 *first_stages;
  const i32 *stage_starts;
  i32 from, to, blocks;
};

#define WALK_PARAMETERS const i64 *first_stages, const i32 *stage_starts, i32 from, i32 to, i32 blocks
#define THE_WALK Walk{first_stages, stage_starts, from, to, blocks}
#define SAMPLE (blockIdx.x / blocks)

/* A stage's variables are shared among the teams. There is more than one stage only if a sample has one block. */
template <class Visit> INLINE void each_variable(const Walk &walk, bool is_backward, Visit visit) {
  i32 sample = blockIdx.x / walk.blocks, teams = blockDim.x / TEAM;
  i32 team = blockIdx.x % walk.blocks * teams + threadIdx.x / TEAM;
  const i32 *starts = walk.stage_starts + walk.first_stages[sample];
  i32 to = lesser((i64)walk.to, walk.first_stages[sample + 1] - walk.first_stages[sample]);
  for (i32 step = 0; step < to - walk.from; step++) {
    i32 stage = is_backward ? to - 1 - step : walk.from + step;
    for (i64 v = (i64)starts[stage] + team, end = starts[stage + 1]; v < end; v += teams * walk.blocks) visit((i32)v);
    __syncthreads();
  }
}

/* `floors` gets what was taken off each row. `fixed` is null where nothing is. */
SWEEP_KERNEL load_own(GRAPH_PARAMETERS, const i64 *own_at, const i32 *fixed, real *floors) {
  const Graph graph = THE_GRAPH;
  FOR_EACH_TEAM(v, variables) {
    Row row;
    i32 held = fixed ? fixed[v] : -1;
    EACH_CHUNK(c)
      row.at[c] = LABEL(c) < counts[v] && (held < 0 || held == LABEL(c)) ? energies[own_at[v] + LABEL(c)] : INF;
    real least = normalise(row, counts[v]);
    store(graph.own, v, row);
    if (!LANE) floors[v] = least;
  }
}

#endif
