// Attention and its gradients, in fp32 or fp64.
#include "attention.h"

extern "C" Status attend(const Real* scale, const Heads* tensors, Int count) {
    const Heads &query = tensors[0], &key = tensors[1], &value = tensors[2], &output = tensors[3];
    const Scratch scratch(WORKSPACE + query.tokens * ceil_div(key.tokens, LANES), omp_get_max_threads());
    if (!scratch.data) return OUT_OF_MEMORY;

#pragma omp parallel for schedule(dynamic)
    for (Int head = 0; head < count; head++) {
        Vec* workspace = scratch.for_this_thread();
        const Scores weights{workspace + WORKSPACE, query.tokens, key.tokens};
        weights.set_to_weights(query[head], key[head], *scale, workspace);
        multiply(weights.matrix(), value[head], output.at(head), output.token_stride, workspace);
    }
    return DONE;
}

extern "C" Status attend_backward(const Real* scale, const Heads* tensors, Int count) {
    const Heads &query = tensors[0], &key = tensors[1], &value = tensors[2], &grad = tensors[3];
    const Heads &grad_query = tensors[4], &grad_key = tensors[5], &grad_value = tensors[6];
    const Scratch scratch(WORKSPACE + 2 * query.tokens * ceil_div(key.tokens, LANES), omp_get_max_threads());
    if (!scratch.data) return OUT_OF_MEMORY;

#pragma omp parallel for schedule(dynamic)
    for (Int head = 0; head < count; head++) {
        Vec* workspace = scratch.for_this_thread();
        const Scores weights{workspace + WORKSPACE, query.tokens, key.tokens};
        const Scores grads{weights.row(query.tokens), query.tokens, key.tokens};
        weights.set_to_weights(query[head], key[head], *scale, workspace);
        grads.set_to_dot_products(grad[head], value[head], 0, workspace);
        for (Int row = 0; row < query.tokens; row++) {  // through the softmax
            Vec *own = grads.row(row), *weight = weights.row(row), mean = {};
            for (Int i = 0; i < grads.vectors; i++) mean += weight[i] * own[i];
            mean = combine_lanes(mean, add);
            for (Int i = 0; i < grads.vectors; i++) own[i] = (own[i] - mean) * weight[i] * *scale;
        }
        multiply(grads.matrix(), key[head], grad_query.at(head), grad_query.token_stride, workspace);
        multiply(grads.matrix().transposed(), query[head], grad_key.at(head), grad_key.token_stride, workspace);
        multiply(weights.matrix().transposed(), grad[head], grad_value.at(head), grad_value.token_stride, workspace);
    }
    return DONE;
}
