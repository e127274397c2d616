"""Find pictures that are copies of each other, even after resizing or saving as a JPEG.

It compares thumbnails, not a net's features: shrinking a picture hardly changes its thumbnail,
but moves its features as far as another photo of the same scene would.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.sparse import coo_array, csgraph
from sklearn.neighbors import NearestNeighbors

from cifar_jax.data import Split

SIDE = 16
NEIGHBOURS = 20
# A copy is this much nearer than the last of the neighbours. Being relative, the rule also suits
# sets such as handwriting or X-rays, in which all thumbnails are alike.
MOST_DISTANCE_RATIO = 0.3
# Pictures with one layout are near each other too, but their texture differs. Capping the steps
# between pixels, in grey levels, keeps a few strong edges from outweighing that texture.
LEAST_CORRELATION = 0.4
MOST_STEP = 2
_PAIRS_AT_ONCE = 2**14


class Copies(NamedTuple):
    twin: np.ndarray  # int [N]: the first earlier picture that this one copies, or -1
    similarity: np.ndarray  # float [N], to that twin: 1 for identical pixels
    group: np.ndarray  # int [N], shared by the pictures that copies link


def find_copies(images: Split) -> Copies:
    count = len(images)
    _, first, inverse = np.unique(images.hashes, return_index=True, return_inverse=True)
    distinct = np.sort(first)
    pairs, similarities = _near_pairs(_thumbnails(images.subset(distinct)))

    twin, similarity = np.full(count, -1), np.zeros(count)
    later, earlier = distinct[pairs.max(1)], distinct[pairs.min(1)]
    order = np.lexsort((earlier, later))
    chosen = order[np.unique(later[order], return_index=True)[1]]
    twin[later[chosen]], similarity[later[chosen]] = earlier[chosen], similarities[chosen]
    repeats = np.flatnonzero(first[inverse] != np.arange(count))
    twin[repeats], similarity[repeats] = first[inverse[repeats]], 1

    links = np.r_[later, repeats], np.r_[earlier, twin[repeats]]
    graph = coo_array((np.ones(len(links[0]), bool), links), shape=(count, count))
    return Copies(twin, similarity, csgraph.connected_components(graph, directed=False)[1])


def _thumbnails(images: Split) -> np.ndarray:
    """uint8 [N, SIDE, SIDE, 3], as brightness and two colour differences."""
    small = np.empty((len(images), SIDE, SIDE, 3), np.uint8)
    for row in range(len(images)):
        image = Image.fromarray(images.take(np.array([row]))[0])
        small[row] = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BOX).convert("YCbCr"))
    return small


def _near_pairs(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions [P, 2] of near-copies, and each pair's similarity [P], below 1."""
    count = len(thumbnails)
    if count < 2:
        return np.zeros((0, 2), int), np.zeros(0)
    # JPEG keeps colour more coarsely than brightness, and so does the outline.
    outline = np.hstack([_pooled(thumbnails[..., :1], 8), 2 * _pooled(thumbnails[..., 1:], 2)])
    search = NearestNeighbors(n_neighbors=min(NEIGHBOURS, count - 1), algorithm="brute")
    distances, neighbours = search.fit(outline).kneighbors()  # in blocks, with no N-by-N matrix
    ratios = distances / np.maximum(distances[:, -1:], 1e-6)
    rows, ranks = np.nonzero(ratios < MOST_DISTANCE_RATIO)
    pairs = np.stack([rows, neighbours[rows, ranks]], -1)
    blocks = np.array_split(pairs, len(pairs) // _PAIRS_AT_ONCE + 1)
    correlations = np.concatenate([_correlations(thumbnails[block, :, :, 0]) for block in blocks])
    alike = correlations > LEAST_CORRELATION
    return pairs[alike], np.minimum(1 - ratios[rows, ranks][alike], 0.9999)


def _pooled(planes: np.ndarray, side: int) -> np.ndarray:
    """[N, SIDE, SIDE, C] to the means over a grid of this side, float32 [N, side * side * C]."""
    cells = planes.reshape(len(planes), side, SIDE // side, side, SIDE // side, -1)
    return cells.mean((2, 4), np.float32).reshape(len(planes), -1)


def _correlations(pairs: np.ndarray) -> np.ndarray:
    """How alike the texture of each pair [P, 2, SIDE, SIDE] is: [P] in [-1, 1], 0 if blank."""
    grey = pairs.astype(np.float32)
    steps = np.concatenate([np.diff(grey), np.diff(grey.swapaxes(2, 3))], -1)
    steps = steps.clip(-MOST_STEP, MOST_STEP)
    products = np.einsum("paij,pbij->abp", steps, steps)
    return products[0, 1] / np.maximum(np.sqrt(products[0, 0] * products[1, 1]), 1e-6)
