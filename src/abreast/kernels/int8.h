// Quantizing inputs to 8 bits, and multiplying them with quantized weights.
//
// With VNNI, one instruction adds four products to a 32-bit sum. Without it, the usual int8 kernels widen every
// product with a second multiplication that halves their speed. Here 32 products are summed in 16 bits first.
// That cannot overflow: by Cauchy-Schwarz the sum is at most the product of the two vectors' norms, and both are
// scaled to keep that below 2^15. See int8.py.
#include "vectors.h"

#if !defined(__AVX2__)
#error "int8 needs an x86 processor with AVX2"
#endif

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
#define HAS_VNNI true
#else
#define HAS_VNNI false
#endif

#ifdef __AVX512BF16__  // for the attention between the layers
#define HAS_BF16 true
#else
#define HAS_BF16 false
#endif

constexpr Int STEPS = 16, GROUP = 4 * STEPS, HALF = GROUP / 2;  // a step multiplies four channels
constexpr float MAX_INPUT = 127, ZERO_POINT = 128;
constexpr Int ROWS = VECTOR_BYTES == 64 ? 12 : 6, COLUMNS = 2;  // of a tile, whose sums fill the registers
constexpr Int PANEL = COLUMNS * LANES;                          // output channels
constexpr Int CACHE_LINE = 64;

typedef int32_t Words __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef uint32_t Bytes __attribute__((vector_size(VECTOR_BYTES)));

// A pixel's group of channels. Byte b of step s is channel STEPS * b + s, so each half has its own 16-bit sum.
struct Inputs {
    int32_t steps[STEPS];
    float scale;
};

// The weights of one group of input channels, for a panel of output channels.
struct Weights {
    Words start[COLUMNS];  // of the sums; it cancels the inputs' zero point
    Words steps[STEPS][COLUMNS];
    Words scales[COLUMNS];  // a float with VNNI, and otherwise a whole number for each half
};

INLINE Vec square_root(Vec values) {
    asm("vsqrtps %0, %0" : "+v"(values));
    return values;
}

// Lane i of the result combines all the lanes of `vectors[i]`.
template <Int DISTANCE = 1, typename Combine>
INLINE Vec reduce_each(const Vec* vectors, Combine combine) {
    if constexpr (DISTANCE == LANES) return vectors[0];
    else {
        Vec a = reduce_each<2 * DISTANCE>(vectors, combine);
        Vec b = reduce_each<2 * DISTANCE>(vectors + DISTANCE, combine);
        Words is_of_b;
        UNROLLED for (Int lane = 0; lane < LANES; lane++) is_of_b[lane] = lane & DISTANCE;
        Vec others = is_of_b ? a : b, swapped;
        UNROLLED for (Int lane = 0; lane < LANES; lane++) swapped[lane] = others[lane ^ DISTANCE];
        return combine(is_of_b ? b : a, swapped);
    }
}

// Quantizes one group of LANES pixels, whose scales share a vector. `halves` is 1 if the channels end halfway.
static void quantize(const float* const* pixels, Int first, const float* means, const float* factors, Int halves,
                     float max_norm, Inputs* groups, Int stride) {
    constexpr Int PER_HALF = HALF / LANES, PER_BYTE = STEPS / LANES;
    Vec values[LANES][2 * PER_HALF], norms[2][LANES], peaks[LANES];  // the last two are squared
    for (Int pixel = 0; pixel < LANES; pixel++) {
        Vec norm[2] = {}, peak[2] = {};
        UNROLLED for (Int i = 0; i < 2 * PER_HALF; i++) {
            Int at = first + i * LANES, half = i / PER_HALF;
            Vec value = half < halves ? (load(pixels[pixel] + at) - load(means + at)) * load(factors + at) : Vec{};
            Vec square = value * value;
            values[pixel][i] = value;
            norm[half] = i % PER_HALF ? norm[half] + square : square;
            peak[half] = i % PER_HALF ? larger(peak[half], square) : square;
        }
        norms[0][pixel] = norm[0], norms[1][pixel] = norm[1], peaks[pixel] = larger(peak[0], peak[1]);
    }
    Vec one = reduce_each(norms[0], add), other = reduce_each(norms[1], add);
    Vec by_norm = HAS_VNNI ? Vec{} : larger(one, other) * (1 / (max_norm * max_norm));
    Vec by_peak = reduce_each(peaks, larger) * (1 / (MAX_INPUT * MAX_INPUT));
    Vec scales = square_root(larger(by_norm, by_peak) + 1e-36f), inverses = 1 / scales;
    scales += 0 * (one + other);  // which passes a NaN on
    for (Int pixel = 0; pixel < LANES; pixel++, groups += stride) {
        groups->scale = scales[pixel];
        UNROLLED for (Int part = 0; part < PER_BYTE; part++) {
            Bytes packed = {};
            UNROLLED for (Int byte = 0; byte < 4; byte++) {
                Vec shifted = values[pixel][byte * PER_BYTE + part] * inverses[pixel] + (ZERO_POINT + 0.5f);
                packed |= (Bytes)__builtin_convertvector(shifted, Words) << 8 * byte;
            }
            __builtin_memcpy(groups->steps + part * LANES, &packed, sizeof packed);
        }
    }
}

// In assembly, because the compiler would reorder the additions and run out of registers.
#if HAS_VNNI
INLINE void multiply_add(Words& sums, Words inputs, Words weights) {
    if constexpr (VECTOR_BYTES == 64) asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
    else asm("%{vex%} vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
}

INLINE Vec widen(Words sums, const Words& scales) { return __builtin_convertvector(sums, Vec) * (Vec)scales; }
#else
INLINE void multiply_add(Words& sums, Words inputs, Words weights) {
    Words products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(inputs), "v"(weights));
}

INLINE Vec widen(Words sums, const Words& scales) {
    asm("vpmaddwd %1, %0, %0" : "+v"(sums) : "m"(scales));
    return __builtin_convertvector(sums, Vec);
}
#endif

using Sums = Vec[COLUMNS];           // of one row of a tile
using Window = const Inputs* [ROWS];  // the pixel that each row reads at one tap of the kernel

// Weights that a later tile needs. Each group of this tile fetches `step` bytes of them from memory.
struct Ahead {
    const char* address;
    Int step;
};

// Computes HEIGHT rows of a tile from `first_row` on, and returns HEIGHT. Unless IS_SUMMED, each tap has its totals.
template <Int HEIGHT, bool IS_SUMMED>
__attribute__((noinline)) static Int multiply(
    const Window* windows, Int first_row, const Weights* weights, Int taps, Int groups, Sums* totals, Ahead ahead) {
    static const Sums zeros[HEIGHT] = {};
    const Sums* before = zeros;
    for (Int tap = 0; tap < taps; tap++) {
        const Inputs* pixels[HEIGHT];
        UNROLLED for (Int row = 0; row < HEIGHT; row++) pixels[row] = windows[tap][first_row + row];
        for (Int group = 0; group < groups; group++, weights++, before = totals, ahead.address += ahead.step) {
            prefetch(ahead.address), prefetch(ahead.address + CACHE_LINE);
            Words sums[HEIGHT][COLUMNS];
            UNROLLED for (Int row = 0; row < HEIGHT; row++)
                UNROLLED for (Int column = 0; column < COLUMNS; column++) sums[row][column] = weights->start[column];
            UNROLLED for (Int step = 0; step < STEPS; step++)
                UNROLLED for (Int row = 0; row < HEIGHT; row++) {
                    Words inputs = Words{} + pixels[row][group].steps[step];
                    UNROLLED for (Int column = 0; column < COLUMNS; column++)
                        multiply_add(sums[row][column], inputs, weights->steps[step][column]);
                }
            UNROLLED for (Int row = 0; row < HEIGHT; row++) {
                float scale = pixels[row][group].scale;
                UNROLLED for (Int column = 0; column < COLUMNS; column++)
                    totals[row][column] =
                        before[row][column] + widen(sums[row][column], weights->scales[column]) * scale;
            }
        }
        if (!IS_SUMMED) before = zeros, totals += ROWS;
    }
    return HEIGHT;
}
