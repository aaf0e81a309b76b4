"""Nearest neighbors among embeddings, by cosine similarity."""

import numpy as np

MIN_NORM = 1e-12  # keeps a zero vector at 0
MAX_SIMILARITY_COUNT = 1 << 24  # in memory at a time


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of `vectors` [count, features] to unit length."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), MIN_NORM)


def find_nearest_neighbors(
    embeddings: np.ndarray, queries: np.ndarray, candidates: np.ndarray, neighbor_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest of `candidates` to each of `queries`, and their similarities, both [queries, neighbors].

    All indices are rows of `embeddings`. A row is not its own neighbor. The nearest comes first.
    """
    neighbor_count = max(0, min(neighbor_count, len(candidates) - 1))
    vectors = normalize_rows(embeddings)
    candidate_vectors = vectors[candidates]
    indices = []
    similarities = []
    for chunk in np.array_split(queries, 1 + len(queries) * len(candidates) // MAX_SIMILARITY_COUNT):
        matrix = np.where(chunk[:, None] == candidates, -np.inf, vectors[chunk] @ candidate_vectors.T)
        nearest = np.argsort(-matrix, axis=1)[:, :neighbor_count]
        indices.append(candidates[nearest])
        similarities.append(np.take_along_axis(matrix, nearest, axis=1))
    return np.concatenate(indices), np.concatenate(similarities)
