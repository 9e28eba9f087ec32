// Attention between int8 layers, on AVX-512 with bf16. Only the operands of its two matmuls are rounded to bf16.
#define BF16_PAIRS
#include "attention.h"

// Pairs each row's neighbouring numbers. The rows are padded to whole vectors, and `to` may be `from` itself.
static Matrix pair_columns(const Matrix from, Vec* to) {
    const Int vectors = ceil_div(from.columns, LANES), stride = ceil_div(vectors, 2);
    for (Int row = 0; row < from.rows; row++)
        for (Int i = 0; i < vectors; i += 2) {
            const Real* numbers = from.at(row, i * LANES);
            to[row * stride + i / 2] = in_order(load(numbers), i + 1 < vectors ? load(numbers + LANES) : Vec{});
        }
    return {(Real*)to, from.rows, ceil_div(from.columns, 2), stride * LANES, 1};
}

// Pairs each column's neighbouring numbers. A row is a whole number of vectors.
static Matrix pair_rows(const Matrix from, Vec* to) {
    const Matrix paired{(Real*)to, ceil_div(from.rows, 2), from.columns, from.columns, 1};
    for (Int row = 0; row < from.rows; row += 2)
        for (Int i = 0; i < from.columns; i += LANES)
            *to++ = interleaved(load(from.at(row, i)), row + 1 < from.rows ? load(from.at(row + 1, i)) : Vec{});
    return paired;
}

extern "C" Status attend(const Real* scale, const Heads* tensors, Int count) {
    const Heads &query = tensors[0], &key = tensors[1], &value = tensors[2], &output = tensors[3];
    const Int operand = (max(query.tokens, key.tokens) + 1) * query.features / LANES;
    const Int scores = query.tokens * ceil_div(key.tokens, LANES);
    const Scratch scratch(WORKSPACE + 2 * operand + scores, omp_get_max_threads());
    if (!scratch.data) return OUT_OF_MEMORY;

#pragma omp parallel for schedule(dynamic)
    for (Int head = 0; head < count; head++) {
        Vec *workspace = scratch.for_this_thread(), *left = workspace + WORKSPACE, *right = left + operand;
        const Scores weights{right + operand, query.tokens, key.tokens};
        weights.set_to_weights(pair_columns(query[head], left), pair_columns(key[head], right), *scale, workspace);
        multiply(pair_columns(weights.matrix(), weights.data), pair_rows(value[head], right), output.at(head),
                 output.token_stride, workspace);
    }
    return DONE;
}
