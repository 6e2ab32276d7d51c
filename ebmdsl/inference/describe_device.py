"""What runs on the GPU and what stays on the CPU, in plain words."""

from ebmdsl.inference.options import FOR_MINIMA, FOR_SOFT_MINIMA, Inference
from ebmdsl.program.program import Program

_AUTOMATIC = ("loopy", "trw", "trws", "anneal", "gibbs", "cuts", "mean_field")


def describe_device(program: Program, inference: Inference) -> str:
    from ebmdsl.inference.graph.cuda.sweeper import ON_HOST  # the CUDA modules load only for this back end

    names = FOR_MINIMA | FOR_SOFT_MINIMA
    on_gpu, on_cpu = ["tables and their gradients"], ["reading and indexing the data"]
    if program.schema.continuous:
        on_cpu.append("choosing the points at which to read real variables, and sparse solves")
    if program.lattice:
        on_gpu.append("the lattice's passes, best paths and samples")
        on_cpu += ["listing the lattice's arcs, and composition", "nbest"]
    elif program.schema.discrete and program.energy.on_chain and inference.tries_exact:
        on_gpu.append("the chain's passes")
        on_cpu.append("nbest")
    elif program.schema.discrete:
        used = _AUTOMATIC if inference.tries_exact else (inference.method,)
        on_gpu.append("elimination, a level of the junction tree at a time")
        on_cpu.append("the search for an order of elimination")
        for method in dict.fromkeys([*used, "local"]):
            (on_cpu if method in ON_HOST else on_gpu).append("loopy messages" if method == "loopy" else names[method])
        on_cpu.append("backtracking")
    if program.schema.parameters:
        on_gpu.append("the optimiser")
        on_cpu.append("the planes of bcfw")
    lines = [
        f"  On the GPU: {'; '.join(on_gpu)}.",
        f"  On the CPU, where needed, being sequential: {'; '.join(on_cpu)}.",
    ]
    return "\n".join(["Back end: cuda", *lines])
