// The processor's widest SIMD vectors, with loads and stores for a tensor's memory.
//
// Each kernel is built for one dtype (-DSTORED) and this processor. Images are channels-last, and a vector
// holds neighbouring channels of one pixel. No result depends on the number of threads.
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif

enum class bfloat16 : uint16_t {};
using Int = int64_t;
using Stored = STORED;  // in memory
using Real = REAL;      // in arithmetic

constexpr Int LANES = VECTOR_BYTES / sizeof(Real);
typedef Real Vec __attribute__((vector_size(VECTOR_BYTES), may_alias));

enum Status { DONE, OUT_OF_MEMORY };

constexpr Int min(Int a, Int b) { return a < b ? a : b; }
constexpr Int max(Int a, Int b) { return a > b ? a : b; }
constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }

constexpr auto add = [](Vec a, Vec b) { return a + b; };
constexpr auto larger = [](Vec a, Vec b) { return a > b ? a : b; };

// The first channel of a vector. The last vector overlaps the one before it, rather than being short.
constexpr Int first_channel(Int vector, Int channels) { return min(vector * LANES, channels - LANES); }

// The hardware prefetcher follows only a few streams. The address need not be valid.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

INLINE Vec load(const Real* from) {
    Vec values;
    __builtin_memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store(Real* to, Vec values) { __builtin_memcpy(to, &values, sizeof values); }

#if IS_BF16 && defined(__AVX512BF16__)
#include <immintrin.h>

INLINE Vec load(const bfloat16* from) {
    return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from)), 16);
}

INLINE void store(bfloat16* to, Vec values) {
    _mm256_storeu_si256((__m256i*)to, (__m256i)_mm512_cvtneps_pbh((__m512)values));
}
#elif IS_BF16
typedef uint32_t Bits __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t HalfBits __attribute__((vector_size(VECTOR_BYTES / 2)));

INLINE Vec load(const bfloat16* from) {
    HalfBits halves;
    __builtin_memcpy(&halves, from, sizeof halves);
    return (Vec)(__builtin_convertvector(halves, Bits) << 16);
}

INLINE void store(bfloat16* to, Vec values) {
    Bits bits = (Bits)values, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16, nan = Bits{} + 0x7fc0;
    HalfBits halves = __builtin_convertvector(values == values ? nearest_even : nan, HalfBits);
    __builtin_memcpy(to, &halves, sizeof halves);
}
#endif

#ifdef __AVX512BF16__
// The numbers of `first` in bf16, and then those of `second`. In assembly, since immintrin.h is slow to compile.
INLINE Vec in_order(Vec first, Vec second) {
    asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
    return first;
}

// Each lane gets a word with that lane's two numbers in bf16.
INLINE Vec interleaved(Vec first, Vec second) {
    typedef uint16_t Halves __attribute__((vector_size(VECTOR_BYTES)));
    constexpr Halves order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                              8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    Vec words = in_order(first, second);
    asm("vpermw %0, %1, %0" : "+v"(words) : "v"(order));
    return words;
}
#endif

// Workspace. It is allocated before the threads start, so that a failure can be reported.
struct Scratch {
    Vec* const data;
    const Int stride;  // from one copy to the next

    explicit Scratch(Int vectors, Int copies = 1)
        : data((Vec*)aligned_alloc(sizeof(Vec), sizeof(Vec) * vectors * copies)), stride(vectors) {}
    Scratch(const Scratch&) = delete;
    ~Scratch() { free(data); }

    Vec* for_this_thread() const { return data + stride * omp_get_thread_num(); }
};
