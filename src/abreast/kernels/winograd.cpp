// Winograd convolutions of size KERNEL x KERNEL, with stride 1 and "same" padding.
//
// A tile of the input and a kernel are each transformed to a basis where their convolution is one product at
// each point, and the products are transformed back to 4x4 pixels of the output (Lavin and Gray, 2016). Summed
// over the channels, the products at one point are a matmul. Tiles go through all three stages a block at a
// time, so that they stay in the processor's cache.
#include "vectors.h"

constexpr int OUT = 4, TILE = OUT + KERNEL - 1, POINTS = TILE * TILE;

// ---- The transforms: Toom-Cook's, in one dimension.

// The interpolation nodes, besides infinity. These five round less than the usual 0, ±1 and ±2.
constexpr double NODES_3X3[] = {0, 2. / 3, -2. / 3, 3. / 2, -3. / 2};
constexpr double NODES_5X5[] = {0, 1, -1, .5, -.5, 2, -2};
constexpr const double* NODES = KERNEL == 3 ? NODES_3X3 : NODES_5X5;

template <int R, int C>
struct Matrix {
    static constexpr int rows = R, columns = C;
    double at[R][C] = {};

    constexpr Matrix<C, R> transposed() const {
        Matrix<C, R> result;
        for (int r = 0; r < R; r++)
            for (int c = 0; c < C; c++) result.at[c][r] = at[r][c];
        return result;
    }
};

template <int TERMS>
constexpr Matrix<TILE, TERMS> evaluation(bool with_lagrange_divisors) {
    Matrix<TILE, TERMS> result;
    for (int node = 0; node < TILE - 1; node++) {
        double power = 1;
        for (int other = 0; other < TILE - 1; other++)
            if (with_lagrange_divisors && other != node) power /= NODES[node] - NODES[other];
        for (int term = 0; term < TERMS; term++, power *= NODES[node]) result.at[node][term] = power;
    }
    result.at[TILE - 1][TERMS - 1] = 1;
    return result;
}

// Each row is the polynomial that is zero at all other nodes.
constexpr Matrix<TILE, TILE> interpolation() {
    Matrix<TILE, TILE> result;
    for (int node = 0; node < TILE; node++) {
        double* terms = result.at[node];
        terms[0] = 1;
        for (int other = 0; other < TILE - 1; other++)
            for (int term = TILE - 1; term >= 0 && other != node; term--)
                terms[term] = (term ? terms[term - 1] : 0) - NODES[other] * terms[term];
    }
    return result;
}

constexpr auto FROM_INPUTS = interpolation();            // the paper's B^T
constexpr auto FROM_KERNELS = evaluation<KERNEL>(true);  // G
constexpr auto FROM_OUTPUTS = evaluation<OUT>(false);    // A
constexpr auto TO_KERNELS = FROM_KERNELS.transposed();
constexpr auto TO_OUTPUTS = FROM_OUTPUTS.transposed();

// Unrolled, so that the compiler drops the matrix's zeros and ones.
template <const auto& M, class Read, class Write>
INLINE void transform_1d(Read read, Write write) {
    Vec line[M.columns];
    UNROLLED for (int c = 0; c < M.columns; c++) line[c] = read(c);
    UNROLLED for (int r = 0; r < M.rows; r++) {
        Vec sum = -Vec{};  // the compiler may drop -0 from a sum, but not +0
        UNROLLED for (int c = 0; c < M.columns; c++)
            if (M.at[r][c] != 0) sum += Real(M.at[r][c]) * line[c];
        write(r, sum);
    }
}

template <const auto& M, class Read, class Write>
INLINE void transform_2d(Read read, Write write) {
    Vec half[M.rows][M.columns];
    for (int c = 0; c < M.columns; c++)
        transform_1d<M>([&](int r) { return read(r, c); }, [&](int r, Vec v) { half[r][c] = v; });
    for (int r = 0; r < M.rows; r++)
        transform_1d<M>([&](int c) { return half[r][c]; }, [&](int c, Vec v) { write(r, c, v); });
}

// ---- The matmul. It multiplies words: each is one number, or two in bf16 where the processor supports that.

#if IS_BF16 && defined(__AVX512BF16__) && KERNEL == 3  // a larger tile would magnify bf16's rounding too much
constexpr int PER_WORD = 2;

INLINE Vec multiply_add(Vec sum, Real word, Vec words) {
    return (Vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)_mm512_set1_ps(word), (__m512bh)words);
}

INLINE Vec pack_words(Vec first, Vec second) { return interleaved(first, second); }
#else
constexpr int PER_WORD = 1;

INLINE Vec multiply_add(Vec sum, Real word, Vec words) { return sum + word * words; }
INLINE Vec pack_words(Vec, Vec only) { return only; }
#endif

// The accumulators that fit in registers: ROWS rows of a panel, which is two vectors wide.
constexpr int ROWS = VECTOR_BYTES == 64 ? 8 : 6, PANEL = 2 * LANES;

// `sums` = `left` @ `right`, for an even number of rows. `right` and `sums` are panels.
template <int AT_ONCE = ROWS>
INLINE void multiply(const Real* left, Int row_stride, Int word_stride, Int rows, Int words, const Vec* right,
                     Vec* sums) {
    for (; rows >= AT_ONCE; rows -= AT_ONCE, left += AT_ONCE * row_stride, sums += 2 * AT_ONCE) {
        Vec partial[2 * AT_ONCE] = {};
        for (Int w = 0; w < words; w++)
            UNROLLED for (int i = 0; i < 2 * AT_ONCE; i++)
                partial[i] = multiply_add(partial[i], left[i / 2 * row_stride + w * word_stride], right[2 * w + i % 2]);
        UNROLLED for (int i = 0; i < 2 * AT_ONCE; i++) sums[i] = partial[i];
    }
    if constexpr (AT_ONCE > 2) multiply<AT_ONCE - 2>(left, row_stride, word_stride, rows, words, right, sums);
}

// Transforms one tile for each slot of a word, and packs them. The points are stored `plane` apart.
template <const auto& M, class Read>
INLINE void transform_to_words(Read read, Vec* to, Int plane) {
    Vec first[TILE][TILE];
    if constexpr (PER_WORD == 2)
        transform_2d<M>([&](int r, int c) { return read(0, r, c); },
                         [&](int r, int c, Vec v) { first[r][c] = v; });
    transform_2d<M>([&](int r, int c) { return read(PER_WORD - 1, r, c); },
                     [&](int r, int c, Vec v) { to[(r * TILE + c) * plane] = pack_words(first[r][c], v); });
}

// Planes that were a power of two apart would all map to the same few cache sets.
constexpr Int odd(Int vectors) { return vectors | 1; }

// ---- Tiles.

struct Tile {
    Stored* image;
    Int top, left, height, width, channels;

    INLINE bool contains(int r, int c) const {
        return uint64_t(top + r) < uint64_t(height) && uint64_t(left + c) < uint64_t(width);
    }
    INLINE Stored* at(int r, int c, Int channel) const {
        Stored* pixel = image + ((top + r) * width + left + c) * channels + channel;
        prefetch(pixel + 2 * OUT * width * channels);
        return pixel;
    }
    INLINE Vec read(int r, int c, Int channel) const { return contains(r, c) ? load(at(r, c, channel)) : Vec{}; }
};

struct Images {
    Stored* pixels;
    Int batch, height, width, channels;

    Int tiles() const { return batch * ceil_div(height, OUT) * ceil_div(width, OUT); }

    // Tiles past the last are empty.
    Tile tile(Int number, Int padding) const {
        if (number >= tiles()) return {};
        Int down = ceil_div(height, OUT), across = ceil_div(width, OUT), row = number / across;
        Stored* image = pixels + row / down * height * width * channels;
        return {image, row % down * OUT - padding, number % across * OUT - padding, height, width, channels};
    }
};

// ---- The convolution, which also computes the input's gradient, with flipped kernels.

struct Kernels {
    const Real* data;
    Int output_stride, input_stride, row_stride, column_stride;

    INLINE Vec read(Int output, Int input, int r, int c) const {
        const Real* first = data + output * output_stride + input * input_stride + r * row_stride + c * column_stride;
        prefetch(first + (PANEL + input % LANES) * output_stride);  // of the next panel
        if (output_stride == 1) return load(first);
        Vec values = {};
        UNROLLED for (int lane = 0; lane < LANES; lane++) values[lane] = first[lane * output_stride];
        return values;
    }
};

// The input channel in a slot of a word. Two that share a word are a vector apart.
constexpr Int input_of(Int word, int slot) { return (word / LANES * PER_WORD + slot) * LANES + word % LANES; }

static void transform_panel(const Kernels& kernels, Int panel, Int words, Vec* to, Int plane) {
    for (Int i = 0; i < 2 * words; i++) {
        const Int output = panel * PANEL + i % 2 * LANES;
        transform_to_words<FROM_KERNELS>(
            [&](int slot, int r, int c) { return kernels.read(output, input_of(i / 2, slot), r, c); }, to + i, plane);
    }
}

extern "C" Status convolve(Stored* x, const Real* weight, const Real* bias, Stored* y, Int batch, Int height,
                           Int width, Int inputs, Int outputs, Int output_stride, Int input_stride, Int row_stride,
                           Int column_stride, Int flipped) {
    const Images from{x, batch, height, width, inputs}, to{y, batch, height, width, outputs};
    const Int sign = flipped ? -1 : 1, corner = flipped * (KERNEL - 1) * (row_stride + column_stride);
    const Kernels kernels{weight + corner, output_stride, input_stride, sign * row_stride, sign * column_stride};

    // Every block reads all the kernels, so large kernels want large blocks.
    const Int threads = omp_get_max_threads(), tiles = from.tiles(), words = inputs / PER_WORD;
    const Int blocks = threads * ceil_div(tiles, threads * min(max(24, outputs / 4), 96));
    const Int block = 2 * ceil_div(tiles, 2 * blocks);
    const Int kernel_plane = odd(2 * words), input_plane = odd(block * words / LANES), sum_plane = odd(2 * block);
    const bool keeps_panels = blocks > 1;  // or else each is transformed when needed, and never leaves the cache
    const Scratch panels(POINTS * kernel_plane, keeps_panels ? outputs / PANEL : 1);
    const Scratch transformed(POINTS * input_plane, threads), products(POINTS * sum_plane, threads);
    if (!panels.data || !transformed.data || !products.data) return OUT_OF_MEMORY;

#pragma omp parallel for
    for (Int panel = 0; panel < keeps_panels * outputs / PANEL; panel++)
        transform_panel(kernels, panel, words, panels.data + panel * panels.stride, kernel_plane);

#pragma omp parallel for
    for (Int first = 0; first < tiles; first += block) {
        Vec *left = transformed.for_this_thread(), *sums = products.for_this_thread();
        for (Int t = 0; t < block; t++) {
            const Tile tile = from.tile(first + t, KERNEL / 2);
            for (Int word = 0; word < words; word += LANES)
                transform_to_words<FROM_INPUTS>(
                    [&](int slot, int r, int c) { return tile.read(r, c, word * PER_WORD + slot * LANES); },
                    left + (t * words + word) / LANES, input_plane);
        }
        for (Int panel = 0; panel < outputs / PANEL; panel++) {
            Vec* right = panels.data + keeps_panels * panel * panels.stride;
            if (!keeps_panels) transform_panel(kernels, panel, words, right, kernel_plane);
            for (Int point = 0; point < POINTS; point++)
                multiply((Real*)(left + point * input_plane), words, 1, block, words, right + point * kernel_plane,
                         sums + point * sum_plane);
            for (Int t = 0; t < block; t++) {
                const Tile tile = to.tile(first + t, 0);
                for (Int half = 0; half < 2; half++) {
                    const Int output = panel * PANEL + half * LANES;
                    const Vec shift = bias ? load(bias + output) : Vec{};
                    transform_2d<TO_OUTPUTS>(
                        [&](int r, int c) { return sums[(r * TILE + c) * sum_plane + 2 * t + half]; },
                        [&](int r, int c, Vec v) {
                            if (tile.contains(r, c)) store(tile.at(r, c, output), v + shift);
                        });
                }
            }
        }
    }
    return DONE;
}

// ---- The kernels' gradient. Here the matmul sums over tiles, so it is tiles that share a word.

constexpr Int MAX_WORDS = 64;

template <const auto& M>
static void transform_tiles(const Images& images, Int first, Int padding, Vec* to, Int plane) {
    const Tile tiles[] = {images.tile(first, padding), images.tile(first + 1, padding)};
    for (Int vector = 0; vector < images.channels / LANES; vector++)
        transform_to_words<M>([&](int slot, int r, int c) { return tiles[slot].read(r, c, vector * LANES); },
                           to + vector / 2 * POINTS * plane + vector % 2, plane);
}

// Adds to `weight_gradient`, which is channels-last.
extern "C" Status add_weight_gradient(Stored* x, Stored* y_gradient, Real* weight_gradient, Int batch,
                                      Int height, Int width, Int inputs, Int outputs) {
    const Images from{x, batch, height, width, inputs}, to{y_gradient, batch, height, width, outputs};
    const Int all_words = ceil_div(from.tiles(), PER_WORD), words = ceil_div(all_words, ceil_div(all_words, MAX_WORDS));
    const Int plane = odd(2 * words), sum_plane = odd(2 * PANEL);
    const Scratch right(POINTS * plane * (inputs / PANEL)), left(POINTS * plane * (outputs / PANEL));
    const Scratch products(POINTS * sum_plane, omp_get_max_threads());
    if (!right.data || !left.data || !products.data) return OUT_OF_MEMORY;

#pragma omp parallel
    for (Int first = 0; first < all_words; first += words) {
#pragma omp for
        for (Int word = 0; word < words; word++) {
            transform_tiles<FROM_INPUTS>(from, (first + word) * PER_WORD, KERNEL / 2, right.data + 2 * word, plane);
            transform_tiles<FROM_OUTPUTS>(to, (first + word) * PER_WORD, 0, left.data + 2 * word, plane);
        }
#pragma omp for collapse(2)
        for (Int output = 0; output < outputs; output += PANEL)
            for (Int input = 0; input < inputs; input += PANEL) {
                Vec* sums = products.for_this_thread();
                for (Int point = 0; point < POINTS; point++)
                    multiply((Real*)(left.data + (output / PANEL * POINTS + point) * plane), 1, PANEL, PANEL, words,
                             right.data + (input / PANEL * POINTS + point) * plane, sums + point * sum_plane);
                for (Int i = 0; i < 2 * PANEL; i++) {
                    Real* kernel =
                        weight_gradient + (output + i / 2) * KERNEL * KERNEL * inputs + input + i % 2 * LANES;
                    transform_2d<TO_KERNELS>([&](int r, int c) { return sums[(r * TILE + c) * sum_plane + i]; },
                                              [&](int r, int c, Vec v) {
                                                  Real* at = kernel + (r * KERNEL + c) * inputs;
                                                  store(at, load(at) + v);
                                              });
                }
            }
    }
    return DONE;
}
