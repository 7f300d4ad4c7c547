"""Connected components of a graph whose nodes are divided into ranges, one for each task.

In a round, each task merges the edges that it received, and sends every node's smallest known
neighbour to the task that owns the node. It also sends one of its own nodes to the owner of that
neighbour, which answers in the next round with a smaller one if it knows any. A node with millions
of neighbours thus receives one edge from each task. After two consecutive rounds in which no task
merged anything, every node's edge leads to the minimum of its component.
"""

import numpy as np

from distpack.kernels.jit import inlined, kernel


@inlined
def find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@inlined
def join_components(parents: np.ndarray, left: int, right: int) -> None:
    """Merge two components, whose smallest node becomes the root."""
    left_root, right_root = find_root(parents, left), find_root(parents, right)
    parents[left_root] = parents[right_root] = min(left_root, right_root)
    parents[left] = parents[right] = min(left_root, right_root)


@kernel
def _label_components(edges: np.ndarray, parents: np.ndarray) -> None:
    for i in range(len(edges)):
        join_components(parents, edges[i, 0], edges[i, 1])
    for node in range(len(parents)):
        parents[node] = find_root(parents, node)


def contract_edges(edges: np.ndarray, own_nodes: range) -> tuple[np.ndarray, bool]:
    """Run one task's round. An edge is a row of two nodes, and belongs to the owner of the first.

    Returns:
        The edges for the next round, and whether this round merged anything.
    """
    nodes = np.sort(np.unique_values(edges))
    edge_indices, roots = np.searchsorted(nodes, edges), np.arange(len(nodes))
    _label_components(edge_indices, roots)
    smaller_indices = np.minimum(*edge_indices.T)
    has_merged = bool((roots[smaller_indices] != smaller_indices).any())
    labels = np.column_stack([nodes, nodes[roots]])[roots != np.arange(len(nodes))]
    is_own = (own_nodes.start <= labels[:, 0]) & (labels[:, 0] < own_nodes.stop)
    remote_labels = labels[is_own & (labels[:, 1] < own_nodes.start)]
    queries = remote_labels[np.unique(remote_labels[:, 1], return_index=True)[1], ::-1]
    return np.concatenate([labels, queries]), has_merged
