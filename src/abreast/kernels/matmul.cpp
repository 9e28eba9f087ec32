// A matmul on all threads, each of which computes whole blocks of the result.
#include "matmul.h"

struct Size {
    Int height, width;
};

// Every block packs its own operands. So the result is divided only as far as it takes to give each thread the same
// number of blocks, and not into flat ones.
static Size block_size(Size result, Int parts, Int threads, Int max_width = MAX_COLUMNS) {
    const Int width = even_part(result.width, max_width, PANEL), blocks = parts * ceil_div(result.width, width);
    Int divisions = 1;
    while (blocks * divisions % threads && blocks * divisions < 8 * threads) divisions++;
    const Int height = ROWS * ceil_div(result.height, ROWS * divisions);
    const bool is_flat = divisions > 1 && height < width && max_width > 2 * PANEL;
    return is_flat ? block_size(result, parts, threads, max_width / 2) : Size{height, width};
}

// Each of the contiguous `results` gets the products of one `part` of the depth. The first also gets the bias.
extern "C" Status matmul(const Real* a, const Real* b, const Real* bias, Real* results, Int rows, Int depth,
                         Int columns, Int part, Int a_row_stride, Int a_column_stride, Int b_row_stride,
                         Int b_column_stride) {
    const Matrix left{a, rows, depth, a_row_stride, a_column_stride};
    const Matrix right{b, depth, columns, b_row_stride, b_column_stride};
    const Int threads = omp_get_max_threads();
    const Size size = block_size({rows, columns}, ceil_div(depth, part), threads);
    const Int height = size.height, width = size.width;
    const Scratch workspace(WORKSPACE, threads);
    if (!workspace.data) return OUT_OF_MEMORY;

#pragma omp parallel for collapse(3) schedule(dynamic)
    for (Int k = 0; k < depth; k += part)
        for (Int column = 0; column < columns; column += width)
            for (Int row = 0; row < rows; row += height)
                multiply_block(left.block(row, k, height, part), right.block(k, column, part, width),
                               bias && !k ? bias + column : nullptr,
                               results + (k / part * rows + row) * columns + column, columns,
                               workspace.for_this_thread());
    return DONE;
}
