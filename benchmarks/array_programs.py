"""Plain NumPy programs for `arrays.py`. Each takes the module to use as `np`, and makes its own arrays."""


def diffusion(np, size=500, steps=100):
    """A five-point stencil that is written over the array that it reads."""
    u = np.zeros((size, size))
    u[size // 4 : size // 2, size // 3 : size // 2] = 1
    for _ in range(steps):
        middle = u[1:-1, 1:-1]
        middle += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * middle)
    return u


def shallow_water(np, size=400, steps=60):
    """Three coupled fields on a staggered grid."""
    x = np.linspace(-1, 1, size)
    h = 1 + 0.1 * np.exp(-40 * (x[:, None] ** 2 + x**2))
    u, v = np.zeros((size + 1, size)), np.zeros((size, size + 1))
    for _ in range(steps):
        u[1:-1] = 0.999 * u[1:-1] - 0.3 * (h[1:] - h[:-1])
        v[:, 1:-1] = 0.999 * v[:, 1:-1] - 0.3 * (h[:, 1:] - h[:, :-1])
        h = h - 0.3 * h * (u[1:] - u[:-1] + v[:, 1:] - v[:, :-1])
    return h


def option_prices(np, count=2_000_000):
    """A long formula with costly functions, once."""
    spot, years = np.linspace(50, 150, count), np.linspace(2, 0.1, count)

    def normal_cdf(x):
        return 0.5 + 0.5 * np.tanh(0.7978845608 * (x + 0.044715 * x * x * x))

    spread = 0.3 * np.sqrt(years)
    upper = (np.log(spot / 100) + 0.065 * years) / spread
    return spot * normal_cdf(upper) - 100 * np.exp(-0.02 * years) * normal_cdf(upper - spread)


def implied_volatility(np, count=500_000, rounds=6):
    """Newton's method, with many named temporaries that each have several uses."""
    moneyness, root = np.linspace(0.9, 1.1, count), np.sqrt(np.linspace(2, 0.5, count))
    wanted, volatility = np.maximum(moneyness - 1, 0) + 0.08 * root, np.full(count, 0.3)

    def normal(x):
        density = 0.3989422804 * np.exp(-0.5 * x * x)
        t = 1 / (1 + 0.33267 * np.abs(x))
        tail = density * t * (0.4361836 + t * (0.937298 * t - 0.1201676))
        return density, np.where(x > 0, 1 - tail, tail)

    for _ in range(rounds):
        spread = volatility * root
        upper = np.log(moneyness) / spread + 0.5 * spread
        density, chance = normal(upper)
        price = moneyness * chance - normal(upper - spread)[1]
        volatility = volatility - (price - wanted) / (moneyness * density * root)
    return volatility


def reaction(np, size=300, steps=150):
    """Two chemicals on a periodic grid, whose neighbours come from `roll`."""
    u, v = np.ones((size, size)), np.zeros((size, size))
    v[size // 3 : size // 2, size // 4 : size // 2] = 0.25

    def laplacian(x):
        return np.roll(x, 1, 0) + np.roll(x, -1, 0) + np.roll(x, 1, 1) + np.roll(x, -1, 1) - 4 * x

    for _ in range(steps):
        made = u * v * v
        u, v = u + 0.16 * laplacian(u) - made + 0.035 * (1 - u), v + 0.08 * laplacian(v) + made - 0.1 * v
    return v


def gravity(np, count=700, steps=10):
    """Broadcasts between all pairs, and sums of them."""
    angle = np.linspace(0, 40, count)
    x, y, u, v = angle * np.cos(angle), angle * np.sin(angle), np.zeros(count), np.zeros(count)
    for _ in range(steps):
        dx, dy = x - x[:, None], y - y[:, None]
        square = dx * dx + dy * dy + 0.1
        pull = 1 / (square * np.sqrt(square))
        u += 0.01 * np.sum(dx * pull, axis=1)
        v += 0.01 * np.sum(dy * pull, axis=1)
        x += 0.01 * u
        y += 0.01 * v
    return np.stack([x, y])


def relaxation(np, size=200):
    """A loop whose end depends on a reduction, so that every round waits."""
    u, change = np.zeros((size, size)), 1.0
    u[0] = 1
    while change > 5e-4:
        new = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        change = np.max(np.abs(new - u[1:-1, 1:-1]))
        u[1:-1, 1:-1] = new
    return u


def elimination(np, size=300):
    """Gaussian elimination, whose slices have a new shape at each step."""
    index = np.arange(size)
    a = 1 / (1 + np.abs(index - index[:, None]))
    for k in range(size - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, k + 1 :]
    return a


def short_vectors(np, steps=3000):
    """Arrays so small that only the cost of a call counts."""
    x, v = np.linspace(0, 1, 50), np.zeros(50)
    for _ in range(steps):
        v[1:-1] += 0.1 * (x[2:] - 2 * x[1:-1] + x[:-2])
        x += 0.1 * v
    return x


def single_elements(np, size=20_000):
    """A recurrence over single elements."""
    x = np.linspace(0, 1, size)
    for i in range(1, size):
        x[i] = 0.5 * x[i - 1] + x[i] / 3
    return x


PROGRAMS = [
    *(diffusion, shallow_water, option_prices, implied_volatility, reaction, gravity),
    *(relaxation, elimination, short_vectors, single_elements),
]
