/* Approximate inference on factor graphs: the unit behind `CudaSweeper`, with belief propagation, TRW-S and Gibbs
 * sampling. It is built for rows of EBM_WIDTH labels. sweep_graph.cuh has the layout of the graphs, and sweep_rows.cuh
 * that of the messages. */
#include "sweep_dual.cuh"
#include "sweep_gibbs.cuh"
#include "sweep_marginals.cuh"
