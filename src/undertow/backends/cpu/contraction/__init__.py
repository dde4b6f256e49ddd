"""Turns sums of products in loop nests into register-tiled matrix products.

    for i, j in parallel(n, m):             packed = pack(w)
        total = b[j]                        for block in parallel(blocks):
        for k in range(d):          ->          sums = matrix_product(x[block], packed)
            total += x[i, k] * w[k, j]          for i, j in block:
        out[i, j] = f(total)                        out[i, j] = f(b[j] + sums[i, j])

Each sum leaves its nest, and gets a loop order of its own. So do the accumulates of an adjoint,
which is how one backward nest becomes a product for each gradient.

- `terms` finds the products that are added up.
- `operands` describes each factor, and the target, as a dense array over some of the counters.
- `contractions` decides out of which loops a sum can move.
- `costs` chooses among those, and chooses the vector axis and the register tile.
- `blocking` first cuts a parallel loop into blocks that fit the cache, and distributes its body.
- `lowering` builds the packing loops and the products.
"""
