"""The paper's step in float64 NumPy, with finite differences for gradients and SciPy for the coefficients."""

import numpy as np
from scipy import optimize, special


def best_coefficients(responses, margins, radius, fixed=(None, None, None)):
    if None not in fixed:
        return np.array(fixed, float)
    start = np.array([(1 - sum(c or 0 for c in fixed)) / fixed.count(None) if c is None else c for c in fixed])
    size = np.abs(responses - responses.mean(1, keepdims=True)).mean() + 1e-300
    rules = [{"type": "eq", "fun": lambda b: b.sum() - 1}, {"type": "ineq", "fun": lambda b: radius**2 - b @ b}]
    rules += [{"type": "eq", "fun": lambda b, i=i, c=c: b[i] - c} for i, c in enumerate(fixed) if c is not None]
    return optimize.minimize(
        lambda b: (objective(responses, margins, start) - objective(responses, margins, b)) / size,
        start,
        jac=lambda b: -special.expit(-margins - responses @ b) @ responses / len(margins) / size,
        constraints=rules,
        method="SLSQP",
        options={"ftol": 1e-14, "maxiter": 500},
    ).x


def objective(responses, margins, beta):
    return special.log_expit(margins + responses @ np.asarray(beta, float)).mean()


def features(weights, images):
    """A 3x3 convolution with a padding of 1."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    return np.einsum("nhwcij,ijco->nhwo", windows, weights["conv/kernel"])


def forward(weights, images):
    """Convolution, BatchNorm on the batch's statistics if it has weights, tanh, and a dense layer."""
    x = features(weights, images)
    if "norm/scale" in weights:
        x = (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-5) * weights["norm/scale"] + weights["norm/bias"]
    return np.tanh(x).reshape(len(x), -1) @ weights["head/kernel"] + weights["head/bias"]


def gradient(loss, weights):
    grads = {name: np.zeros_like(value) for name, value in weights.items()}
    for name, value in weights.items():
        for index in np.ndindex(value.shape):
            nudge = np.zeros_like(value)
            nudge[index] = 1e-6
            grads[name][index] = (loss(weights | {name: value + nudge}) - loss(weights | {name: value - nudge})) / 2e-6
    return grads


def flat(weights):
    return np.concatenate([np.ravel(weights[name]) for name in sorted(weights)])


def step(weights, clean, adversarial, labels, *, fixed, radius=1.0, trades=None, mart=None, match_norm=False):
    """beta, the combined gradient, p_clean and the norm ratio."""
    rows = np.arange(len(labels))

    def loss(w, images):
        log_p = special.log_softmax(forward(w, images), 1)
        if trades is None and mart is None:
            return -log_p[rows, labels].mean()
        log_clean = special.log_softmax(forward(w, clean), 1)
        divergence = (np.exp(log_clean) * (log_clean - log_p)).sum(1)
        if trades:
            return np.mean(-log_clean[rows, labels] + trades * divergence)
        rival = np.array([np.delete(p, y).max() for p, y in zip(np.exp(log_p), labels, strict=True)])
        boosted = -log_p[rows, labels] - np.log(1 - rival)  # equations 8 and 11 of Wang et al., 2020
        return np.mean(boosted + mart * divergence * (1 - np.exp(log_clean[rows, labels])))

    def margin(w):
        logits = forward(w, adversarial)
        return np.array([z[y] - np.delete(z, y).max() for z, y in zip(logits, labels, strict=True)])

    g_clean, g_adv = gradient(lambda w: loss(w, clean), weights), gradient(lambda w: loss(w, adversarial), weights)
    moved = {
        name: w + (0.01 * np.linalg.norm(w) * g_adv[name] / np.linalg.norm(g_adv[name]) if w.ndim > 1 else 0)
        for name, w in weights.items()
    }
    candidates = [g_clean, g_adv, gradient(lambda w: loss(w, adversarial), moved)]
    scale = forward(weights, adversarial).std(1, ddof=1) + 1e-6
    probed = [margin({name: w - 0.01 * g[name] for name, w in weights.items()}) for g in candidates]
    beta = best_coefficients(((np.array(probed) - margin(weights)) / scale).T, margin(weights) / scale, radius, fixed)
    g_clean, g_adv, g_awp = map(flat, candidates)
    update = beta @ np.array([g_clean, g_adv, g_awp])
    if match_norm:
        update *= np.linalg.norm(g_awp) / np.linalg.norm(update)
    return beta, update, update @ g_clean / (g_clean @ g_clean), np.linalg.norm(update) / np.linalg.norm(g_awp)
