// Convolutions of side SIDE and stride 1 that keep the image's size, by Winograd's method.
//
// A tile of the input and a kernel are each taken into a basis where their convolution is one product at
// each point, and the products are taken back to 4x4 pixels of the output (Lavin and Gray, 2016). Summed over
// the channels, the products at one point are a matmul. Tiles go through all of it a block at a time, so that
// they stay in the processor's cache.
#include "vectors.h"

constexpr int OUT = 4, TILE = OUT + SIDE - 1, POINTS = TILE * TILE;

// ---- The bases: Toom-Cook's, in one dimension.

// With infinity, where polynomials are evaluated. Five round less with these than with 0, ±1 and ±2.
constexpr double FIVE[] = {0, 2. / 3, -2. / 3, 3. / 2, -3. / 2}, SEVEN[] = {0, 1, -1, .5, -.5, 2, -2};
constexpr const double* PLACES = SIDE == 3 ? FIVE : SEVEN;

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
    for (int place = 0; place < TILE - 1; place++) {
        double power = 1;
        for (int other = 0; other < TILE - 1; other++)
            if (with_lagrange_divisors && other != place) power /= PLACES[place] - PLACES[other];
        for (int term = 0; term < TERMS; term++, power *= PLACES[place]) result.at[place][term] = power;
    }
    result.at[TILE - 1][TERMS - 1] = 1;
    return result;
}

// Each row is the polynomial that is zero at all other places.
constexpr Matrix<TILE, TILE> interpolation() {
    Matrix<TILE, TILE> result;
    for (int place = 0; place < TILE; place++) {
        double* terms = result.at[place];
        terms[0] = 1;
        for (int other = 0; other < TILE - 1; other++)
            for (int term = TILE - 1; term >= 0 && other != place; term--)
                terms[term] = (term ? terms[term - 1] : 0) - PLACES[other] * terms[term];
    }
    return result;
}

constexpr auto FROM_INPUTS = interpolation();
constexpr auto FROM_KERNELS = evaluation<SIDE>(true);
constexpr auto FROM_OUTPUTS = evaluation<OUT>(false);
constexpr auto TO_KERNELS = FROM_KERNELS.transposed();
constexpr auto TO_OUTPUTS = FROM_OUTPUTS.transposed();

// Unrolled, so that the compiler drops the matrix's zeros and ones.
template <const auto& M, class Read, class Write>
INLINE void change_line(Read read, Write write) {
    Vec line[M.columns];
    UNROLLED for (int c = 0; c < M.columns; c++) line[c] = read(c);
    UNROLLED for (int r = 0; r < M.rows; r++) {
        Vec sum = -Vec{};  // the zero that can be left out of a sum
        UNROLLED for (int c = 0; c < M.columns; c++)
            if (M.at[r][c] != 0) sum += Real(M.at[r][c]) * line[c];
        write(r, sum);
    }
}

template <const auto& M, class Read, class Write>
INLINE void change_square(Read read, Write write) {
    Vec half[M.rows][M.columns];
    for (int c = 0; c < M.columns; c++)
        change_line<M>([&](int r) { return read(r, c); }, [&](int r, Vec v) { half[r][c] = v; });
    for (int r = 0; r < M.rows; r++)
        change_line<M>([&](int c) { return half[r][c]; }, [&](int c, Vec v) { write(r, c, v); });
}

// ---- The matmul. It multiplies words: each is one number, or two in bf16 where the processor has that.

#if IS_BF16 && defined(__AVX512BF16__) && SIDE == 3  // a larger tile would magnify bf16's rounding too much
constexpr int IN_WORD = 2;

INLINE Vec plus_product(Vec sum, Real word, Vec words) {
    return (Vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)_mm512_set1_ps(word), (__m512bh)words);
}

INLINE Vec as_words(Vec first, Vec second) {
    typedef uint16_t Halves __attribute__((vector_size(64)));
    constexpr Halves in_turn = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (Vec)_mm512_permutexvar_epi16((__m512i)in_turn, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}
#else
constexpr int IN_WORD = 1;

INLINE Vec plus_product(Vec sum, Real word, Vec words) { return sum + word * words; }
INLINE Vec as_words(Vec, Vec only) { return only; }
#endif

// The sums that fit in registers: so many rows, of a panel of two vectors.
constexpr int ROWS = VECTOR_BYTES == 64 ? 8 : 6, PANEL = 2 * LANES;

// `sums` = `left` @ `right`, for an even number of rows. `right` and `sums` are panels.
template <int AT_ONCE = ROWS>
INLINE void multiply(const Real* left, Int row_step, Int word_step, Int rows, Int words, const Vec* right,
                     Vec* sums) {
    for (; rows >= AT_ONCE; rows -= AT_ONCE, left += AT_ONCE * row_step, sums += 2 * AT_ONCE) {
        Vec held[2 * AT_ONCE] = {};
        for (Int w = 0; w < words; w++)
            UNROLLED for (int i = 0; i < 2 * AT_ONCE; i++)
                held[i] = plus_product(held[i], left[i / 2 * row_step + w * word_step], right[2 * w + i % 2]);
        UNROLLED for (int i = 0; i < 2 * AT_ONCE; i++) sums[i] = held[i];
    }
    if constexpr (AT_ONCE > 2) multiply<AT_ONCE - 2>(left, row_step, word_step, rows, words, right, sums);
}

// Takes a square for each place in a word into the basis. Its points go `plane` apart.
template <const auto& M, class Read>
INLINE void change_to_words(Read read, Vec* to, Int plane) {
    Vec first[TILE][TILE];
    if constexpr (IN_WORD == 2)
        change_square<M>([&](int r, int c) { return read(0, r, c); },
                         [&](int r, int c, Vec v) { first[r][c] = v; });
    change_square<M>([&](int r, int c) { return read(IN_WORD - 1, r, c); },
                     [&](int r, int c, Vec v) { to[(r * TILE + c) * plane] = as_words(first[r][c], v); });
}

// Planes that lay a power of two apart would all fall on the same few lines of the cache.
constexpr Int odd(Int vectors) { return vectors | 1; }

// ---- Tiles.

struct Tile {
    Stored* image;
    Int top, left, height, width, channels;

    INLINE bool has(int r, int c) const {
        return uint64_t(top + r) < uint64_t(height) && uint64_t(left + c) < uint64_t(width);
    }
    INLINE Stored* at(int r, int c, Int channel) const {
        Stored* pixel = image + ((top + r) * width + left + c) * channels + channel;
        want_soon(pixel + 2 * OUT * width * channels);
        return pixel;
    }
    INLINE Vec read(int r, int c, Int channel) const { return has(r, c) ? load(at(r, c, channel)) : Vec{}; }
};

struct Images {
    Stored* pixels;
    Int count, height, width, channels;

    Int tiles() const { return count * pieces(height, OUT) * pieces(width, OUT); }

    // Those past the last are empty.
    Tile tile(Int number, Int rim) const {
        if (number >= tiles()) return {};
        Int down = pieces(height, OUT), across = pieces(width, OUT), row = number / across;
        Stored* image = pixels + row / down * height * width * channels;
        return {image, row % down * OUT - rim, number % across * OUT - rim, height, width, channels};
    }
};

// ---- The convolution, which is also its own gradient with the kernels turned round.

struct Kernels {
    const Real* numbers;
    Int output_step, input_step, row_step, column_step;

    INLINE Vec read(Int output, Int input, int r, int c) const {
        const Real* first = numbers + output * output_step + input * input_step + r * row_step + c * column_step;
        want_soon(first + (PANEL + input % LANES) * output_step);  // of the next panel
        if (output_step == 1) return load(first);
        Vec values = {};
        UNROLLED for (int lane = 0; lane < LANES; lane++) values[lane] = first[lane * output_step];
        return values;
    }
};

// The input channel at a place in a word. Two that share a word are a vector apart.
constexpr Int input_of(Int word, int place) { return (word / LANES * IN_WORD + place) * LANES + word % LANES; }

static void change_panel(const Kernels& kernels, Int panel, Int words, Vec* to, Int plane) {
    for (Int i = 0; i < 2 * words; i++) {
        const Int output = panel * PANEL + i % 2 * LANES;
        change_to_words<FROM_KERNELS>(
            [&](int place, int r, int c) { return kernels.read(output, input_of(i / 2, place), r, c); }, to + i, plane);
    }
}

extern "C" Status convolve(Stored* x, const Real* weight, const Real* bias, Stored* y, Int count, Int height,
                           Int width, Int inputs, Int outputs, Int output_step, Int input_step, Int row_step,
                           Int column_step, Int turned) {
    const Images from{x, count, height, width, inputs}, to{y, count, height, width, outputs};
    const Int sign = turned ? -1 : 1, corner = turned * (SIDE - 1) * (row_step + column_step);
    const Kernels kernels{weight + corner, output_step, input_step, sign * row_step, sign * column_step};

    // Every block reads all the kernels, so large kernels want large blocks.
    const Int threads = omp_get_max_threads(), tiles = from.tiles(), words = inputs / IN_WORD;
    const Int blocks = threads * pieces(tiles, threads * least(most(24, outputs / 4), 96));
    const Int block = 2 * pieces(tiles, 2 * blocks);
    const Int kernel_plane = odd(2 * words), input_plane = odd(block * words / LANES), sum_plane = odd(2 * block);
    const bool keeps_panels = blocks > 1;  // else each is made when it is needed, and never leaves the cache
    const Scratch panels(POINTS * kernel_plane, keeps_panels ? outputs / PANEL : 1);
    const Scratch changed(POINTS * input_plane, threads), products(POINTS * sum_plane, threads);
    if (!panels.all || !changed.all || !products.all) return OUT_OF_MEMORY;

#pragma omp parallel for
    for (Int panel = 0; panel < keeps_panels * outputs / PANEL; panel++)
        change_panel(kernels, panel, words, panels.all + panel * panels.each, kernel_plane);

#pragma omp parallel for
    for (Int first = 0; first < tiles; first += block) {
        Vec *left = changed.of_this_thread(), *sums = products.of_this_thread();
        for (Int t = 0; t < block; t++) {
            const Tile tile = from.tile(first + t, SIDE / 2);
            for (Int word = 0; word < words; word += LANES)
                change_to_words<FROM_INPUTS>(
                    [&](int place, int r, int c) { return tile.read(r, c, word * IN_WORD + place * LANES); },
                    left + (t * words + word) / LANES, input_plane);
        }
        for (Int panel = 0; panel < outputs / PANEL; panel++) {
            Vec* right = panels.all + keeps_panels * panel * panels.each;
            if (!keeps_panels) change_panel(kernels, panel, words, right, kernel_plane);
            for (Int point = 0; point < POINTS; point++)
                multiply((Real*)(left + point * input_plane), words, 1, block, words, right + point * kernel_plane,
                         sums + point * sum_plane);
            for (Int t = 0; t < block; t++) {
                const Tile tile = to.tile(first + t, 0);
                for (Int half = 0; half < 2; half++) {
                    const Int output = panel * PANEL + half * LANES;
                    const Vec shift = bias ? load(bias + output) : Vec{};
                    change_square<TO_OUTPUTS>(
                        [&](int r, int c) { return sums[(r * TILE + c) * sum_plane + 2 * t + half]; },
                        [&](int r, int c, Vec v) {
                            if (tile.has(r, c)) store(tile.at(r, c, output), v + shift);
                        });
                }
            }
        }
    }
    return DONE;
}

// ---- The kernels' gradient. Here the matmul sums over tiles, so it is tiles that share a word.

constexpr Int MOST_WORDS = 64;

template <const auto& M>
static void change_tiles(const Images& images, Int first, Int rim, Vec* to, Int plane) {
    const Tile tiles[] = {images.tile(first, rim), images.tile(first + 1, rim)};
    for (Int vector = 0; vector < images.channels / LANES; vector++)
        change_to_words<M>([&](int place, int r, int c) { return tiles[place].read(r, c, vector * LANES); },
                           to + vector / 2 * POINTS * plane + vector % 2, plane);
}

// Adds to `weight_gradient`, which is channels-last.
extern "C" Status add_weight_gradient(Stored* x, Stored* y_gradient, Real* weight_gradient, Int count,
                                      Int height, Int width, Int inputs, Int outputs) {
    const Images from{x, count, height, width, inputs}, to{y_gradient, count, height, width, outputs};
    const Int all_words = pieces(from.tiles(), IN_WORD), words = pieces(all_words, pieces(all_words, MOST_WORDS));
    const Int plane = odd(2 * words), sum_plane = odd(2 * PANEL);
    const Scratch right(POINTS * plane * (inputs / PANEL)), left(POINTS * plane * (outputs / PANEL));
    const Scratch products(POINTS * sum_plane, omp_get_max_threads());
    if (!right.all || !left.all || !products.all) return OUT_OF_MEMORY;

#pragma omp parallel
    for (Int first = 0; first < all_words; first += words) {
#pragma omp for
        for (Int word = 0; word < words; word++) {
            change_tiles<FROM_INPUTS>(from, (first + word) * IN_WORD, SIDE / 2, right.all + 2 * word, plane);
            change_tiles<FROM_OUTPUTS>(to, (first + word) * IN_WORD, 0, left.all + 2 * word, plane);
        }
#pragma omp for collapse(2)
        for (Int output = 0; output < outputs; output += PANEL)
            for (Int input = 0; input < inputs; input += PANEL) {
                Vec* sums = products.of_this_thread();
                for (Int point = 0; point < POINTS; point++)
                    multiply((Real*)(left.all + (output / PANEL * POINTS + point) * plane), 1, PANEL, PANEL, words,
                             right.all + (input / PANEL * POINTS + point) * plane, sums + point * sum_plane);
                for (Int i = 0; i < 2 * PANEL; i++) {
                    Real* kernel = weight_gradient + (output + i / 2) * SIDE * SIDE * inputs + input + i % 2 * LANES;
                    change_square<TO_KERNELS>([&](int r, int c) { return sums[(r * TILE + c) * sum_plane + i]; },
                                              [&](int r, int c, Vec v) {
                                                  Real* at = kernel + (r * SIDE + c) * inputs;
                                                  store(at, load(at) + v);
                                              });
                }
            }
    }
    return DONE;
}
