"""Models whose robustness is known without running an attack."""

import numpy as np

ROW_EPSILON = {"linf": 0.1, "l2": 0.5}
FIRST_ROBUST_ROW = {"linf": 20, "l2": 22}


def row_model(classes=10):
    """Logit k is the sum of row k."""
    return lambda images: images.sum(axis=(2, 3))[:, :classes]


def row_data(classes=10, width=10):
    """Grey images whose label's row is brighter by t: t / 2 from the boundary in Linf, t * sqrt(width / 2) in L2."""
    index = np.arange(40)
    images = np.full((40, 10, width, 1), 0.5, np.float32)
    images[index, index % classes] += (0.005 + 0.01 * index)[:, None, None]
    return images, index % classes


def shortest_move(point, normal, offset, norm):
    """The least d with offset + <normal, d> = 0 inside [0, 1], by sorting in float64; and whether there is one."""
    point, normal = point.astype(float), normal.astype(float)
    sign = -np.sign(normal) if offset >= 0 else np.sign(normal)
    room, weight = np.where(sign > 0, 1 - point, point), abs(normal)
    speed = np.ones_like(weight) if norm == "linf" else weight
    order = sorted(np.flatnonzero(weight), key=lambda i: room[i] / speed[i])
    for position, i in enumerate(order):
        stopped, moving = order[:position], order[position:]
        time = (abs(offset) - weight[stopped] @ room[stopped]) / (weight[moving] @ speed[moving])
        if time * speed[i] <= room[i]:
            return sign * np.minimum(time * speed, room), True
    return sign * room, False


def size(delta, norm):
    return np.linalg.norm(delta.reshape(len(delta), -1).astype(float), np.inf if norm == "linf" else 2, axis=1)


def linear_distances(weights, images, labels, norm):
    """How far each image is from another class of the model `images @ weights`."""

    def distance(point, normal):
        move, reached = shortest_move(point, normal, point @ normal, norm)
        return size(move[None], norm)[0] if reached else np.inf

    return np.array(
        [
            min(distance(image.ravel(), other - weights[:, label]) for other in np.delete(weights.T, label, axis=0))
            for image, label in zip(images, labels, strict=True)
        ]
    )


def assert_valid(result, logits_fn, images, labels, epsilon, norm):
    """The returned images are allowed ones, and classifying them gives the reported verdicts."""
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    assert size(result.adversarial - images, norm).max() <= epsilon * (1 + 1e-5) + 1e-6
    np.testing.assert_array_equal(np.argmax(logits_fn(result.adversarial), axis=1) == labels, result.robust)
    untouched = result.robust | ~result.correct
    np.testing.assert_array_equal(result.adversarial[untouched], images[untouched])
