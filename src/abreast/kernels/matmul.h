// One thread's matmul, with the usual blocking for caches. A block of the right matrix is packed into panels that
// stay in the second-level cache, and each panel is multiplied by a few rows of the left one in registers.
#include "vectors.h"

constexpr Int ROWS = VECTOR_BYTES == 64 ? 12 : 6, PANEL = 2 * LANES;  // the sums that fit in registers
constexpr Int MAX_DEPTH = 256, MAX_COLUMNS = 256;                     // of a packed block
constexpr Int STRIP = 8 * ROWS;                                       // rows that are packed at once
constexpr Int LINE = 64 / sizeof(Real);                               // of the cache
constexpr Real ZEROS[PANEL] = {};

#ifdef BF16_PAIRS  // each element of the operands is a word with two bf16 numbers, and both products are summed
constexpr Int PER_WORD = 2;

INLINE void multiply_add(Vec& sums, Real word, Vec words) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(word - Vec{}), "v"(words));  // subtracting zero only broadcasts
}
#else
constexpr Int PER_WORD = 1;

INLINE void multiply_add(Vec& sums, Real number, Vec numbers) { sums += number * numbers; }
#endif

struct Matrix {
    const Real* data;
    Int rows, columns, row_stride, column_stride;

    INLINE const Real* at(Int row, Int column) const { return data + row * row_stride + column * column_stride; }
    Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
    Matrix block(Int row, Int column, Int height, Int width) const {
        return {at(row, column), min(height, rows - row), min(width, columns - column), row_stride, column_stride};
    }
};

// The least multiple of `unit` that divides `size` into as few parts as `most` would.
constexpr Int even_part(Int size, Int most, Int unit = 1) { return unit * ceil_div(size, unit * ceil_div(size, most)); }

// Copies each WIDTH columns into a contiguous matrix of their own. The last is filled up with zeros.
template <Int WIDTH>
static void pack(const Matrix from, Real* __restrict to) {
    const Int whole = from.column_stride == 1 ? from.columns / WIDTH * WIDTH : 0;
    for (Int row = 0; row < from.rows; row++)
        for (Int first = 0; first < whole; first += WIDTH) {
            prefetch(from.at(row + 8, first));
            __builtin_memcpy(to + first * from.rows + row * WIDTH, from.at(row, first), WIDTH * sizeof(Real));
        }
    for (Int first = whole; first < from.columns; first += WIDTH) {
        const Int width = min(WIDTH, from.columns - first);
        if (width < WIDTH) __builtin_memset(to + first * from.rows, 0, from.rows * WIDTH * sizeof(Real));
        for (Int top = 0; top < from.rows; top += LINE)  // so that a transposed matrix is read in whole lines
            for (Int i = 0; i < width; i++) {
                prefetch(from.at(top, first + WIDTH + i));
                for (Int row = top; row < min(from.rows, top + LINE); row++)
                    to[first * from.rows + row * WIDTH + i] = *from.at(row, first + i);
            }
    }
}

// `to` = `start` + `left` @ `panel`, for ROWS whole rows. `start` may be null.
template <Int STEP>
INLINE void multiply_tile(const Real* left, Int row_stride, Int depth, const Vec* panel, const Real* start,
                          Int start_stride, Real* to, Int stride) {
    UNROLLED for (Int row = 0; row < ROWS; row++) __builtin_prefetch(to + row * stride + PANEL - 1, 1);
    Vec sums[2 * ROWS] = {};
    _Pragma("GCC unroll 4") for (Int k = 0; k < depth; k++)
        _Pragma("GCC unroll 24") for (Int i = 0; i < 2 * ROWS; i++)
            multiply_add(sums[i], left[i / 2 * row_stride + k * STEP], panel[2 * k + i % 2]);
    _Pragma("GCC unroll 24") for (Int i = 0; i < 2 * ROWS; i++)
        store(to + i / 2 * stride + i % 2 * LANES,
              start ? sums[i] + load(start + i / 2 * start_stride + i % 2 * LANES) : sums[i]);
}

// The same for all the panels of a block, and for up to ROWS rows. STEP is the column stride of `left`.
template <Int STEP>
static void multiply_rows(const Matrix left, const Vec* panels, Int columns, const Real* start, Int start_stride,
                          Real* to, Int stride) {
    const Int depth = left.columns, row_stride = STEP == 1 ? left.row_stride : 1;
    const Int ahead = ceil_div(ceil_div(depth, LINE), ceil_div(columns, PANEL)) * LINE;
    for (Int first = 0, k = 0; first < columns; first += PANEL, panels += 2 * depth) {
        for (const Int end = min(depth, k + ahead); STEP == 1 && k < end; k += LINE)  // the next rows, bit by bit
            UNROLLED for (Int row = 0; row < ROWS; row++) prefetch(left.at(ROWS + row, k));
        if (left.rows == ROWS && first + PANEL <= columns) {
            multiply_tile<STEP>(left.data, row_stride, depth, panels, start ? start + first : nullptr, start_stride,
                                to + first, stride);
            continue;
        }
        Real edge[ROWS][PANEL];
        multiply_tile<STEP>(left.data, row_stride, depth, panels, nullptr, 0, edge[0], PANEL);
        for (Int row = 0; row < left.rows; row++) {
            const Real* addends = start ? start + row * start_stride + first : ZEROS;
            Real* results = to + row * stride + first;
            const Int width = min(PANEL, columns - first), whole = width / LANES * LANES;
            for (Int i = 0; i < whole; i += LANES) store(results + i, load(edge[row] + i) + load(addends + i));
            for (Int i = whole; i < width; i++) results[i] = edge[row][i] + addends[i];
        }
    }
}

constexpr Int PANELS_SIZE = MAX_DEPTH * MAX_COLUMNS / LANES, WORKSPACE = PANELS_SIZE + MAX_DEPTH * STRIP / LANES;

// `right` has at most MAX_COLUMNS columns, and `panels` has room for WORKSPACE vectors. `bias` may be null.
static void multiply_block(const Matrix& left, const Matrix& right, const Real* bias, Real* result, Int stride,
                           Vec* panels) {
    Real* const strip = (Real*)(panels + PANELS_SIZE);
    const Int depth = even_part(right.rows, MAX_DEPTH);
    for (Int k = 0; k < right.rows; k += depth) {
        pack<PANEL>(right.block(k, 0, depth, right.columns), (Real*)panels);
        for (Int first = 0; first < left.rows; first += STRIP) {
            const Matrix rows = left.block(first, k, STRIP, depth);
            const Int unpacked = left.column_stride == 1 ? rows.rows / ROWS * ROWS : 0;
            pack<ROWS>(rows.block(unpacked, 0, STRIP, depth).transposed(), strip);
            for (Int row = 0; row < rows.rows; row += ROWS) {
                Matrix few = rows.block(row, 0, ROWS, depth);
                const bool is_packed = row >= unpacked;
                if (is_packed) few.data = strip + (row - unpacked) * few.columns;
                Real* to = result + (first + row) * stride;
                const auto multiply = is_packed ? multiply_rows<ROWS> : multiply_rows<1>;
                multiply(few, panels, right.columns, k ? to : bias, k ? stride : 0, to, stride);
            }
        }
    }
}
