"""Even positions by edge colouring: a k-regular bipartite graph is the union of k perfect matchings."""

import numpy as np
import scipy  # Its submodules load on first use.
import scipy.sparse as sp

from fewruns.numerics import Ints


def equalise_positions(sequences: Ints, rng: np.random.Generator) -> Ints:
    """Permute each row of tasks so that a task's counts in any two columns differ by at most one."""
    sequence_count, length = sequences.shape
    # Split each task into nodes of `length` runs. Dummy sequences fill the nodes that fall short.
    runs = np.lexsort((rng.random(sequences.size), sequences.ravel()))
    tasks = sequences.ravel()[runs]
    nodes = np.cumsum((np.arange(len(tasks)) - np.searchsorted(tasks, tasks)) % length == 0) - 1
    node_count = nodes[-1] + 1
    node_tasks = tasks[np.searchsorted(nodes, np.arange(node_count))]
    dummy_nodes = np.repeat(np.arange(node_count), length - np.bincount(nodes))
    rows = np.append(runs // length, sequence_count + np.arange(len(dummy_nodes)) // length)
    edges = np.ones(len(rows)), (rows, np.append(nodes, dummy_nodes))
    graph, columns = sp.csr_array(edges, shape=(node_count, node_count)), []
    for _ in range(length):
        matching = scipy.sparse.csgraph.maximum_bipartite_matching(graph, perm_type="column")
        columns.append(node_tasks[matching[:sequence_count]])
        graph = graph - sp.eye_array(node_count, format="csr")[matching]
    # The matchings favour low indices, so their order is shuffled.
    return np.column_stack(columns)[:, rng.permutation(length)]
