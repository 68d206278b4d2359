"""Williams's carry-over balanced Latin squares, for users who have the same set of tasks."""

import numpy as np

from fewruns.numerics import Bools, Ints


def build_williams_sequences(tasks: Ints, starts: Ints, rng: np.random.Generator) -> tuple[Ints, Bools]:
    """Reorder each sequence ``tasks[starts[i]:starts[i + 1]]`` as a row of its task set's Williams design.

    For k tasks, row r is r + (0, 1, −1, 2, −2, …) mod k. An odd k needs the k reversed rows too.
    A sequence whose task set is unique keeps its order. The mask marks the sequences in complete designs.
    """
    lengths = np.diff(starts)
    task_keys = rng.integers(2**63, size=tasks.max() + 1, dtype=np.uint64)[tasks]
    _, groups, group_sizes = np.unique(
        np.add.reduceat(task_keys, starts[:-1]), return_inverse=True, return_counts=True
    )
    by_group = np.lexsort((rng.random(len(groups)), groups))
    rows = np.empty_like(groups)
    rows[by_group] = np.arange(len(groups)) - np.searchsorted(groups[by_group], groups[by_group])
    design_sizes = lengths * (1 + lengths % 2)
    is_complete = rows < group_sizes[groups] // design_sizes * design_sizes

    sequences = np.repeat(np.arange(len(lengths)), lengths)
    row, length, start = rows[sequences], lengths[sequences], starts[sequences]
    positions = np.arange(len(tasks)) - start
    columns = np.where(row % design_sizes[sequences] < length, positions, length - 1 - positions)
    symbols = (row + np.where(columns % 2, (columns + 1) // 2, -(columns // 2))) % length
    # Sorting by the random keys assigns the symbols to the tasks at random, alike for the whole group.
    square_tasks = tasks[np.lexsort((task_keys, sequences))][start + symbols]
    return np.where(group_sizes[groups[sequences]] > 1, square_tasks, tasks), is_complete
