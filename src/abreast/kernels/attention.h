// The parts of scaled dot-product attention. A thread takes one head at a time, whose weights stay in its cache.
#include "matmul.h"

// A tensor of batch x heads x tokens x features, whose features are contiguous.
struct Heads {
    Real* data;
    Int heads, tokens, features, batch_stride, head_stride, token_stride;

    Real* at(Int head) const { return data + head / heads * batch_stride + head % heads * head_stride; }
    Matrix operator[](Int head) const { return {at(head), tokens, features, token_stride, 1}; }
};

static void multiply(const Matrix& left, const Matrix& right, Real* result, Int stride, Vec* workspace) {
    const Int width = even_part(right.columns, MAX_COLUMNS, PANEL);
    for (Int column = 0; column < right.columns; column += width)
        multiply_block(left, right.block(0, column, right.rows, width), nullptr, result + column, stride, workspace);
}

// For x <= 0. It is 2^n e^r for the nearest whole n, with a Taylor series for the small remainder r.
INLINE Vec exponential(Vec x) {
    if constexpr (sizeof(Real) > sizeof(float)) {
        for (Int lane = 0; lane < LANES; lane++) x[lane] = __builtin_exp(x[lane]);
        return x;
    } else {
        typedef uint32_t Bits __attribute__((vector_size(VECTOR_BYTES)));
        constexpr Real LN2_HIGH = 355.0 / 512, LN2_LOW = 0.6931471805599453 - LN2_HIGH, LEAST = -60;
        constexpr Real ROUNDER = (3 << 22) + 127;  // adding it leaves the biased exponent of 2^n in the low bits
        const Vec shifted = x * (1 / (LN2_HIGH + LN2_LOW)) + ROUNDER, n = shifted - ROUNDER;
        const Vec r = x - n * LN2_HIGH - n * LN2_LOW;
        constexpr int DEGREE = PER_WORD == 1 ? 7 : 3;  // the error is then below the rounding of the result
        Real coefficient = PER_WORD == 1 ? 1.0 / 5040 : 1.0 / 6;
        Vec series = Vec{} + coefficient;
        UNROLLED for (int degree = DEGREE; degree > 0; degree--) series = series * r + (coefficient *= degree);
        return x < LEAST ? 0 : series * (Vec)((Bits)shifted << 23);
    }
}

template <Int DISTANCE = LANES / 2, typename Combine>
INLINE Vec combine_lanes(Vec values, Combine combine) {
    if constexpr (DISTANCE == 0) return values;
    else {
        Vec swapped;
        UNROLLED for (Int lane = 0; lane < LANES; lane++) swapped[lane] = values[lane ^ DISTANCE];
        return combine_lanes<DISTANCE / 2>(combine(values, swapped), combine);
    }
}

// One head's queries x keys, with each row padded to whole vectors.
struct Scores {
    Vec* data;
    Int queries, keys, vectors = ceil_div(keys, LANES);

    Vec* row(Int query) const { return data + query * vectors; }
    Matrix matrix() const { return {(Real*)data, queries, keys, vectors * LANES, 1}; }

    void set_to_dot_products(const Matrix& left, const Matrix& right, Real padding, Vec* workspace) const {
        for (Int query = 0; query < queries; query++) row(query)[vectors - 1] = Vec{} + padding;
        multiply(left, right.transposed(), (Real*)data, vectors * LANES, workspace);
    }

    void set_to_weights(const Matrix& query, const Matrix& key, Real scale, Vec* workspace) const {
        set_to_dot_products(query, key, -__builtin_inf(), workspace);
        for (Vec* scores = data; scores < row(queries); scores += vectors) {
            Vec peak = scores[0], sum = {};
            for (Int i = 1; i < vectors; i++) peak = larger(peak, scores[i]);
            peak = combine_lanes(peak, larger);
            for (Int i = 0; i < vectors; i++) sum += scores[i] = exponential((scores[i] - peak) * scale);
            const Vec inverse = 1 / combine_lanes(sum, add);
            for (Int i = 0; i < vectors; i++) scores[i] *= inverse;
        }
    }
};
