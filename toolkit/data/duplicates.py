"""Finding near-duplicates (another format, size, quality or orientation) and frames of one scene, from pixels.

An image's fingerprint is the lowest frequencies of its cosine transform, which resizing and compression barely
change, and which mirroring and quarter turns only permute and negate. Three rules link images:

- Two images are near-duplicates when they differ by no more than re-encoding explains, and by much less than either
  differs from its other neighbors. The second condition keeps similar digits and parts apart.
- A cluster too large for that comparison is near-duplicates when it is isolated and its images differ only by noise.
- Any other isolated cluster of similar images is a scene, such as the frames of a fixed or panning camera.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from toolkit.data.neighbors import CHUNK_SIZE, NeighborGraph, find_components, search_neighbors
from toolkit.records.preprocessing import PixelRange

LUMA_RADIUS, CHROMA_RADIUS = 9, 2  # the highest frequencies kept, in half periods per image
_SQUARED_FREQUENCY_GRID = np.add.outer(*[np.arange(LUMA_RADIUS + 1) ** 2] * 2)
_COEFFICIENT_MASK = np.stack(
    [radius**2 >= _SQUARED_FREQUENCY_GRID for radius in (LUMA_RADIUS, CHROMA_RADIUS, CHROMA_RADIUS)]
)
# Of each coefficient; 0 marks a channel's mean.
SQUARED_FREQUENCIES = np.stack([_SQUARED_FREQUENCY_GRID] * 3)[_COEFFICIENT_MASK].astype(np.float32)
RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
FINGERPRINT_DTYPE = np.dtype([("content", "<u8"), ("side", "<i4"), ("spectrum", "<f2", len(SQUARED_FREQUENCIES))])

# Re-encoding tolerance: a fraction of the image's contrast (larger for a small image), blur, and rounding.
TOLERANCE, TOLERANCE_PIXELS = 0.03, 3.0
MAX_BLUR = 0.004
MEAN_ROUNDING = 1.5
# A near-duplicate's distance is at most this fraction of the distance to the neighbor of that rank.
MAX_NEIGHBOR_DISTANCE_RATIO = 0.15
NEIGHBOR_RANK = 16
TREE_COUNT = 10
CANDIDATE_RATIO = 3 * MAX_NEIGHBOR_DISTANCE_RATIO  # the search's distances still include blur
# Noise: the largest standard deviation of a pixel in gray levels, and the largest peak in standard deviations.
MAX_NOISE, MAX_NOISE_PEAK = 12.0, 4.0
MIN_NOISE_CLUSTER_SIZE = NEIGHBOR_RANK // 2
# A scene's neighboring frames differ by at most this fraction of their contrast.
MAX_SCENE_STEP = 0.6
MIN_SCENE_SIZE = 8  # solar cells cut from one ingot form similar clusters of up to six
MAX_SCENE_CLASS_FRACTION = 1 / 3


@lru_cache(256)
def _build_dct_basis(length: int) -> np.ndarray:
    """Return the `[LUMA_RADIUS + 1, length]` DCT-II basis, scaled so that coefficient 0 is the mean."""
    basis = np.cos(np.pi * np.outer(np.arange(LUMA_RADIUS + 1), np.arange(length) + 0.5) / length)
    basis[1:] *= math.sqrt(2)
    basis[length:] = 0  # above the Nyquist frequency
    return (basis / length).astype(np.float32)


def compute_spectra(images: np.ndarray) -> np.ndarray:
    """Return the `[batch, coefficients]` low-frequency DCT of NCHW uint8 `images`, in gray levels."""
    image_count, channels, height, width = images.shape
    row_coefficients = images.reshape(-1, width).astype(np.float32) @ _build_dct_basis(width).T
    row_coefficients = row_coefficients.reshape(image_count, channels, height, -1)
    coefficients = (_build_dct_basis(height) @ row_coefficients).reshape(image_count, channels, -1)
    ycbcr = (RGB_TO_YCBCR if channels == 3 else RGB_TO_YCBCR.sum(axis=1, keepdims=True)) @ coefficients
    return ycbcr.reshape(image_count, -1)[:, _COEFFICIENT_MASK.ravel()]


def remap_fingerprints(fingerprints: np.ndarray, old_range: PixelRange, new_range: PixelRange) -> np.ndarray:
    """Convert `fingerprints` from pixel range `old_range` to `new_range`. A spectrum is linear in the pixels."""
    spectrum = fingerprints["spectrum"].astype(np.float32) * (old_range[1] - old_range[0])
    spectrum[:, 0] += 255 * (old_range[0] - new_range[0])  # the mean luma
    remapped = fingerprints.copy()
    remapped["spectrum"] = (spectrum / (new_range[1] - new_range[0])).clip(-255, 255)
    return remapped


def _build_orientations() -> tuple[np.ndarray, np.ndarray]:
    """Return `[8, coefficients]` indices and signs that mirror and rotate a spectrum. Row 0 is the identity."""
    indices = np.zeros(_COEFFICIENT_MASK.shape, int)
    indices[_COEFFICIENT_MASK] = np.arange(len(SQUARED_FREQUENCIES))
    _, vertical, horizontal = np.nonzero(_COEFFICIENT_MASK)
    variants = list(product((indices, indices.transpose(0, 2, 1)), (1, -1), (1, -1)))
    signs = [vertical_sign**vertical * horizontal_sign**horizontal for _, vertical_sign, horizontal_sign in variants]
    return np.stack([order[_COEFFICIENT_MASK] for order, _, _ in variants]), np.stack(signs).astype(np.float32)


ORIENTATION_INDICES, ORIENTATION_SIGNS = _build_orientations()
MIRROR_COUNT = 4  # the first four orientations only negate coefficients; the others also transpose


@dataclass(frozen=True, eq=False)
class PixelMatches:
    """The near-duplicate groups of some images, and the neighbor graph of their distinct spectra."""

    duplicate_groups: np.ndarray  # for each image, an index that it shares with its near-duplicates
    point_indices: np.ndarray  # for each image, its point in `graph`
    contrasts: np.ndarray  # for each point, the norm of its spectrum without the channel means
    graph: NeighborGraph

    def find_scenes(self, labels: np.ndarray) -> np.ndarray:
        """Return, for each image, an index that it shares with the other frames of its scene.

        A scene has one label, and at most MAX_SCENE_CLASS_FRACTION of that class. Any other cluster is treated as
        independent objects before one camera, whose background does not identify a subset of a class.
        """
        edges = self.graph.edges
        point_count = len(self.contrasts)
        is_long = self.graph.edge_lengths > MAX_SCENE_STEP * self.contrasts[edges].mean(axis=1)
        is_scene_edge = np.zeros(len(edges), bool)
        class_sizes = np.bincount(labels)
        for clusters in self.graph.find_isolated_clusters(MIN_SCENE_SIZE):
            is_member = clusters[self.point_indices] >= 0
            keys = clusters[self.point_indices][is_member].astype(np.int64) * len(class_sizes) + labels[is_member]
            keys, image_counts = np.unique(keys, return_counts=True)
            cluster_indices, cluster_labels = np.divmod(keys, len(class_sizes))
            is_scene = np.bincount(cluster_indices, minlength=point_count) == 1
            is_scene[cluster_indices[image_counts > MAX_SCENE_CLASS_FRACTION * class_sizes[cluster_labels]]] = False
            internal_indices, edge_clusters = _find_internal_edges(edges, clusters)
            is_scene[edge_clusters[is_long[internal_indices]]] = False
            is_scene_edge[internal_indices[is_scene[edge_clusters]]] = True
        return find_components(point_count, edges[is_scene_edge])[self.point_indices]


def match_pixels(fingerprints: np.ndarray) -> PixelMatches:
    """Find the near-duplicates among `fingerprints`. Time grows as n log n."""
    points, sides, point_indices = _deduplicate_spectra(fingerprints)
    groupings = [fingerprints["content"]]
    first_search = None
    while True:
        graph = search_neighbors(_generate_oriented_views(points), len(points), NEIGHBOR_RANK, CANDIDATE_RATIO)
        if first_search is None:
            first_search = (point_indices, np.linalg.norm(points * (SQUARED_FREQUENCIES > 0), axis=1), graph)
        noise_links = _link_noise_clusters(points, sides, graph)
        links = np.concatenate([_link_close_pairs(points, sides, graph, reorient=True), noise_links])
        components = find_components(len(points), links)
        groupings.append(components[point_indices])
        if not len(noise_links):
            return PixelMatches(merge_groups(*groupings), *first_search)
        # The pair rule misses near-duplicates next to a cluster, so search again with one point for each component.
        representatives = np.unique(components, return_index=True)[1]
        points, sides = points[representatives], sides[representatives]
        point_indices = components[point_indices]


def find_duplicates(fingerprints: np.ndarray) -> np.ndarray:
    """Return, for each image, an index that it shares with its near-duplicates."""
    return match_pixels(fingerprints).duplicate_groups


def find_legacy_duplicates(fingerprints: np.ndarray) -> np.ndarray:
    """Apply only the pair rule, in the stored orientation. Folds under LEGACY_RULES were assigned by these groups."""
    points, sides, point_indices = _deduplicate_spectra(fingerprints)
    graph = search_neighbors([points] * TREE_COUNT, len(points), NEIGHBOR_RANK, CANDIDATE_RATIO)
    components = find_components(len(points), _link_close_pairs(points, sides, graph, reorient=False))
    return merge_groups(components[point_indices], fingerprints["content"])


def mark_duplicates_of(fingerprints: np.ndarray, reference_fingerprints: np.ndarray) -> np.ndarray:
    """Return, for each of `fingerprints`, whether it is a near-duplicate of one of `reference_fingerprints`."""
    groups = find_duplicates(np.concatenate([fingerprints, reference_fingerprints]))
    return np.isin(groups[: len(fingerprints)], groups[len(fingerprints) :])


def merge_groups(*groupings: np.ndarray) -> np.ndarray:
    """Return each item's connected component, where items are linked if they share a group in any of `groupings`."""
    links = []
    for grouping in groupings:
        _, first_indices, group_indices = np.unique(grouping, return_index=True, return_inverse=True)
        links.append(np.column_stack([first_indices[group_indices], np.arange(len(group_indices))]))
    return find_components(len(groupings[0]), np.concatenate(links))


def _deduplicate_spectra(fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct spectra, the shorter side of an image that has each, and each image's index among them."""
    spectrum = np.ascontiguousarray(fingerprints["spectrum"])
    rows = spectrum.view(f"V{spectrum.shape[1] * spectrum.itemsize}").ravel()
    _, unique_indices, point_indices = np.unique(rows, return_index=True, return_inverse=True)
    return spectrum[unique_indices].astype(np.float32), fingerprints["side"][unique_indices], point_indices


def _generate_oriented_views(points: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `points` once for each tree, each in its orientation that best matches that tree's random template.

    Mirrored duplicates get the same orientation unless two orientations nearly tie, which another template resolves.
    """
    rng = np.random.RandomState(1)
    for _ in range(TREE_COUNT):
        template = rng.standard_normal(len(SQUARED_FREQUENCIES)).astype(np.float32)
        templates = np.zeros_like(ORIENTATION_SIGNS)
        np.put_along_axis(templates, ORIENTATION_INDICES, template * ORIENTATION_SIGNS, axis=1)
        orientations = (points @ templates.T).argmax(axis=1)
        view = points.copy()
        is_transposed = orientations >= MIRROR_COUNT
        view[is_transposed] = points[is_transposed].take(ORIENTATION_INDICES[-1], axis=1)
        view *= ORIENTATION_SIGNS[orientations]
        yield view


def _align_pairs(pairs: np.ndarray) -> np.ndarray:
    """Reorient the second spectrum of each `[count, 2, coefficients]` pair to be closest to the first."""
    first, second = pairs[:, 0] * (SQUARED_FREQUENCIES > 0), pairs[:, 1]
    transposed = second.take(ORIENTATION_INDICES[-1], axis=1)
    signs = ORIENTATION_SIGNS[:MIRROR_COUNT].T
    best = np.hstack([(first * second) @ signs, (first * transposed) @ signs]).argmax(axis=1)
    aligned = pairs.copy()
    aligned[:, 1] = np.where(best[:, None] >= MIRROR_COUNT, transposed, second) * ORIENTATION_SIGNS[best]
    return aligned


def _compute_residuals(pairs: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's difference without blur and rounding, and the largest norm that re-encoding explains."""
    difference = pairs[:, 0] - pairs[:, 1]
    detail = pairs.mean(axis=1) * (SQUARED_FREQUENCIES > 0)
    blur_direction = detail * SQUARED_FREQUENCIES  # resizing attenuates each coefficient by the square of its frequency
    blur_strength = (difference * blur_direction).sum(axis=1) / (np.square(blur_direction).sum(axis=1) + 1e-9)
    difference -= blur_strength.clip(-MAX_BLUR, MAX_BLUR)[:, None] * blur_direction
    difference -= difference.clip(-MEAN_ROUNDING, MEAN_ROUNDING) * (SQUARED_FREQUENCIES == 0)
    return difference, (TOLERANCE + TOLERANCE_PIXELS / sides.min(axis=1)) * np.linalg.norm(detail, axis=1) + 1e-3


def _split_chunks(pairs: np.ndarray) -> list[np.ndarray]:
    return np.array_split(pairs, len(pairs) // CHUNK_SIZE + 1)


def _link_close_pairs(points: np.ndarray, sides: np.ndarray, graph: NeighborGraph, *, reorient: bool) -> np.ndarray:
    """Return the close pairs that re-encoding explains, and that are much closer than their other neighbors."""
    links = []
    for pairs in _split_chunks(graph.close_pairs):
        pair_spectra = _align_pairs(points[pairs]) if reorient else points[pairs]
        residuals, limits = _compute_residuals(pair_spectra, sides[pairs])
        limits = np.minimum(limits, MAX_NEIGHBOR_DISTANCE_RATIO * graph.rank_distances[pairs].min(axis=1))
        links.append(pairs[np.linalg.norm(residuals, axis=1) <= limits])
    return np.concatenate(links)


def _link_noise_clusters(points: np.ndarray, sides: np.ndarray, graph: NeighborGraph) -> np.ndarray:
    """Return the edges that are only noise, within isolated clusters of which most edges are."""
    is_link = np.zeros(len(graph.edges), bool)
    for clusters in graph.find_isolated_clusters(MIN_NOISE_CLUSTER_SIZE):
        internal_indices, edge_clusters = _find_internal_edges(graph.edges, clusters)
        # A cheap bound first: edge lengths still include blur and the rounding of the means.
        bounds = 2 * (_compute_noise_limits(sides[graph.edges[internal_indices]]) + MEAN_ROUNDING)
        is_noise = _require_majority(graph.edge_lengths[internal_indices] <= bounds, edge_clusters)
        chunks = _split_chunks(graph.edges[internal_indices[is_noise]])
        is_noise[is_noise] = np.concatenate([_is_noise_difference(points[pairs], sides[pairs]) for pairs in chunks])
        is_link[internal_indices[_require_majority(is_noise, edge_clusters)]] = True
    return graph.edges[is_link]


def _require_majority(mask: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return `mask`, cleared in the clusters where it is not true for most items."""
    return mask & (2 * np.bincount(clusters, mask) > np.bincount(clusters))[clusters]


def _find_internal_edges(edges: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the edges that lie inside a cluster, and the cluster of each."""
    first, second = clusters[edges].T
    internal_indices = np.flatnonzero((first == second) & (first >= 0))
    return internal_indices, first[internal_indices]


def _compute_noise_limits(sides: np.ndarray) -> np.ndarray:
    """Return the distance that MAX_NOISE puts between each pair of images with these shorter sides."""
    return MAX_NOISE * math.sqrt(2 * len(SQUARED_FREQUENCIES)) / sides.min(axis=1)


def _is_noise_difference(pairs: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Return whether each pair's difference is small and spread over the image. A changed object makes a peak."""
    residuals, limits = _compute_residuals(_align_pairs(pairs), sides)
    vertical, horizontal = (frequencies[1:] for frequencies in np.nonzero(_COEFFICIENT_MASK[0]))
    dct_basis = _build_dct_basis(2 * LUMA_RADIUS)
    basis = (dct_basis[vertical, :, None] * dct_basis[horizontal, None, :]).reshape(len(vertical), -1)
    luminance = residuals[:, 1 : 1 + len(vertical)]
    peaks = np.abs(luminance @ (basis / np.linalg.norm(basis, axis=0))).max(axis=1)
    is_spread = peaks <= MAX_NOISE_PEAK * np.sqrt(np.square(luminance).mean(axis=1)) + 1e-3
    return is_spread & (np.linalg.norm(residuals, axis=1) <= np.minimum(limits, _compute_noise_limits(sides)))
