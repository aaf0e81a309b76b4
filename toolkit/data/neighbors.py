"""Approximate nearest-neighbor search with random-projection trees, and single-linkage clusters, in n log n time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

LEAF_SIZE = 64
CHUNK_SIZE = 1 << 13
MIN_DISTANCE = 0.05  # smaller distances are float rounding error
MIN_CLUSTER_GAP_RATIO = 2.0  # an isolated cluster's shortest outgoing edge, over its longest internal edge


@dataclass(frozen=True, eq=False)
class NeighborGraph:
    """The result of `search_neighbors`. Pairs and edges are rows of two point indices."""

    close_pairs: np.ndarray
    rank_distances: np.ndarray  # for each point, the distance to its neighbor of the requested rank
    edges: np.ndarray  # a spanning forest with the single-linkage clusters of all the pairs that were compared
    edge_lengths: np.ndarray

    def find_isolated_clusters(self, min_size: int) -> Iterator[np.ndarray]:
        """Yield, for growing distance thresholds, each point's cluster index, or -1 if it is in no isolated cluster.

        Consecutive thresholds differ by MIN_CLUSTER_GAP_RATIO, so every isolated cluster is a component at one.
        """
        point_count = len(self.rank_distances)
        levels = np.floor(np.log(self.edge_lengths) / math.log(MIN_CLUSTER_GAP_RATIO))
        for level in np.unique(levels):
            is_internal = levels <= level
            components = find_components(point_count, self.edges[is_internal])
            longest_internal = np.zeros(point_count)
            shortest_outgoing = np.full(point_count, np.inf)
            np.maximum.at(longest_internal, components[self.edges[is_internal, 0]], self.edge_lengths[is_internal])
            for endpoints in self.edges[~is_internal].T:
                np.minimum.at(shortest_outgoing, components[endpoints], self.edge_lengths[~is_internal])
            is_isolated = shortest_outgoing >= MIN_CLUSTER_GAP_RATIO * longest_internal
            is_isolated &= np.bincount(components, minlength=point_count) >= min_size
            if is_isolated.any():
                yield np.where(is_isolated[components], components, -1)


def find_components(point_count: int, edges: np.ndarray) -> np.ndarray:
    """Return each point's connected component, numbered in the order of the components' first points."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and `predict` does not need it

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(point_count, point_count))
    return csgraph.connected_components(graph, directed=False)[1]


def search_neighbors(views: Iterable[np.ndarray], point_count: int, rank: int, close_ratio: float) -> NeighborGraph:
    """Build one tree for each `[point_count, features]` array of `views`, and compare the points that share a leaf.

    A pair is close if its distance is at most `close_ratio` times the distance to the neighbor of rank `rank`.
    """
    rng = np.random.RandomState(0)
    rank_distances = np.full(point_count, np.inf, np.float32)
    pair_keys, edges, edge_lengths = [], [], []
    for points in views:
        tree = _build_tree(points, rng)
        for leaves in np.array_split(tree, math.ceil(tree.size / CHUNK_SIZE)):
            leaf_points = points[leaves]
            leaf_points -= leaf_points.mean(axis=1, keepdims=True)  # centering avoids catastrophic cancellation
            squared_norms = np.einsum("lpd,lpd->lp", leaf_points, leaf_points)
            squared_distances = squared_norms[:, :, None] + squared_norms[:, None]
            squared_distances -= 2 * leaf_points @ leaf_points.transpose(0, 2, 1)
            leaf_rank = min(rank, leaves.shape[1] - 1)
            squared_rank_distances = np.sort(squared_distances, axis=2)[:, :, leaf_rank].clip(0)
            rank_distances[leaves] = np.minimum(rank_distances[leaves], np.sqrt(squared_rank_distances))
            row, column = np.divmod(
                np.flatnonzero(squared_distances <= close_ratio**2 * squared_rank_distances[:, :, None]),
                leaves.shape[1],
            )
            first, second = leaves.ravel()[row], leaves[row // leaves.shape[1], column]
            pair_keys.append((first * point_count + second)[first < second])
            order, squared_lengths = _order_leaves(squared_distances)
            edges.append(np.column_stack([leaves.take(order[:-1]).ravel(), leaves.take(order[1:]).ravel()]))
            edge_lengths.append(np.sqrt(squared_lengths.ravel().clip(MIN_DISTANCE**2)))
    close_pairs = np.column_stack(np.divmod(np.unique(np.concatenate(pair_keys)), point_count))
    forest = _compute_spanning_forest(point_count, np.concatenate(edges), np.concatenate(edge_lengths))
    return NeighborGraph(close_pairs, rank_distances, *forest)


def _build_tree(points: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Return point indices in rows of at most LEAF_SIZE, split recursively at the median of a random direction."""
    depth = max(0, math.ceil(math.log2(len(points) / LEAF_SIZE)))
    padded_count = math.ceil(len(points) / 2**depth) * 2**depth
    nodes = np.resize(rng.permutation(len(points)), (1, padded_count))  # a few repeat, so that the halves are equal
    for projections in rng.standard_normal((depth, points.shape[1])).astype(np.float32) @ points.T:
        order = np.argpartition(projections[nodes], nodes.shape[1] // 2, axis=1)
        nodes = np.take_along_axis(nodes, order, axis=1).reshape(2 * len(nodes), -1)
    return nodes


def _order_leaves(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Run Prim's algorithm on `[leaves, size, size]` distances. Return the visiting order and each step's distance.

    The order is `[size, leaves]` indices into the flattened leaves, and the distances are `[size - 1, leaves]`.
    Single-linkage clusters are contiguous in that order, so edges between consecutive points give the same clusters.
    """
    leaf_count, leaf_size, _ = distances.shape
    offsets = np.arange(leaf_count) * leaf_size
    rows = distances.reshape(-1, leaf_size)
    lower_bounds = np.zeros((leaf_count, leaf_size), np.float32)  # infinite once a point is visited
    nearest_distances = np.full((leaf_count, leaf_size), np.inf, np.float32)
    order = [offsets]
    step_distances = []
    for _ in range(1, leaf_size):
        lower_bounds.put(order[-1], np.inf)
        np.minimum(nearest_distances, rows.take(order[-1], axis=0), out=nearest_distances)
        np.maximum(nearest_distances, lower_bounds, out=nearest_distances)
        order.append(offsets + nearest_distances.argmin(axis=1))
        step_distances.append(nearest_distances.take(order[-1]))
    return np.array(order), np.array(step_distances, np.float32)


def _compute_spanning_forest(point_count: int, edges: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges and lengths of the minimum spanning forest. `edges` may repeat, and may hold self-loops."""
    from scipy.sparse import coo_array, csgraph

    keys, key_indices = np.unique(np.minimum(*edges.T) * point_count + np.maximum(*edges.T), return_inverse=True)
    min_lengths = np.full(len(keys), np.inf, np.float32)
    np.minimum.at(min_lengths, key_indices, lengths)
    graph = coo_array((min_lengths, np.divmod(keys, point_count)), shape=(point_count, point_count))
    forest = csgraph.minimum_spanning_tree(graph).tocoo()
    return np.column_stack([forest.row, forest.col]), forest.data
