"""The backward pass of a layer's `marginals`: from padded cotangents to the gradients for parameters and inputs.

The batch is cut into *blocks* of samples, which threads divide up.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.threads import run_shares
from ebmdsl.inference.answers import variables_of
from ebmdsl.program.program import ENERGY
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.device_memory import reports_full_memory, retry_on_oom
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.marginal_gradient import add_marginal_gradient
from ebmdsl.runtime.objective import Evaluation, sum_of
from ebmdsl.runtime.parameters import Gradient
from ebmdsl.torch.padding import PaddedBatch


@reports_full_memory
def marginal_gradients(
    engine: Engine, batch: PaddedBatch, cotangents: Mapping[str, Array], inputs: Sequence[str], clamp: bool, beta: float
) -> dict[str, Array]:
    """The gradients of the sum of the padded marginals times `cotangents`, for the parameters and these `inputs`.

    An input's gradient has the rows of all samples, joined end to end.
    """
    if not batch.count:
        return {}
    energy = engine.loss("softmin(E over all)", tuple(inputs)).tables[ENERGY] if inputs else engine.program.energy
    blocks, values = engine.prepare(batch.dataset, uses_labels=False).blocks, engine.parameter_values()
    fields = [field for field in variables_of(engine.program.schema) if field.name in cotangents]
    rows = {
        field.name: (batch.unpad(field, cotangents[field.name]), batch.dataset.starts(field.shape)) for field in fields
    }

    def of_block(block: Block) -> dict[str, Array]:
        """The cotangents of its samples, which are consecutive."""
        samples = block.batch.data.numbers
        found = {name: joined[starts[samples[0]] : starts[samples[-1] + 1]] for name, (joined, starts) in rows.items()}
        for name in (name for name in engine.plan.paths if name in cotangents and cotangents[name].any()):
            shapes = block.energy(values, beta).further_shapes[name]
            corners = (cotangents[name][n, *map(slice, shape)] for n, shape in zip(samples, shapes, strict=True))
            found[name] = np.concatenate([corner.reshape(-1) for corner in corners])
        return found

    def work(share: Sequence[Block]) -> Gradient:
        gradient = Gradient(values)
        for block in share:
            add_marginal_gradient(block, energy, values, "truth" if clamp else "all", beta, of_block(block), gradient)
        return gradient

    parts = retry_on_oom(blocks, lambda: run_shares(work, blocks, engine.threads))
    total = Evaluation(0, sum_of(parts), parts)
    return values.split(total.gradient) | {name: total.input_gradient(blocks, name) for name in inputs}
