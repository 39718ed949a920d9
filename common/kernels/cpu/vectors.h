// What the CPU kernels share. They are built once for each type of tensor, `real`, and always compute in fp32.

#include <math.h>
#include <stdint.h>
#include <string.h>

_Static_assert(sizeof(long) == 8, "sizes and indices are 64 bits");

#if defined(__AVX512F__)
enum { LANES = 16 };  // floats in a vector register
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))

INLINE long smaller(long a, long b) { return a < b ? a : b; }
INLINE long larger(long a, long b) { return a > b ? a : b; }
INLINE uint32_t bits_of(float x) { return (union { float x; uint32_t bits; }){x}.bits; }
INLINE float float_of(uint32_t bits) { return (union { uint32_t bits; float x; }){bits}.x; }

#ifdef BF16
typedef uint16_t real;
INLINE float widen(real x) { return float_of((uint32_t)x << 16); }
INLINE vector widen_vector(const real *x) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    typedef uint32_t words __attribute__((vector_size(4 * LANES)));
    return (vector)(__builtin_convertvector(*(const halves *)x, words) << 16);
}
// To the nearest, and ties to even, as torch rounds.
INLINE real narrow(float x) { return (x != x ? 0x7fc00000 : bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16; }
#else
typedef float real;
INLINE float widen(real x) { return x; }
INLINE vector widen_vector(const real *x) { return *(const vector *)x; }
INLINE real narrow(float x) { return x; }
#endif

// e^x = 2^n e^r with |r| < 0.35, by Taylor's series. Unlike expf, a compiler can vectorise it. NaN stays NaN.
INLINE float exponential(float x) {
    float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;  // n is in the low bits of `shifted`
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;                   // ln 2 in two parts, so that r is exact
    float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * tail)));
    return x < -87 ? 0 : x > 88 ? INFINITY : series * float_of((bits_of(shifted) + 127) << 23);
}

INLINE float dot(const float *a, const real *b, long count) {
    typedef float four __attribute__((vector_size(16)));
    union { vector whole; four parts[LANES / 4]; } sums = {0};
    float rest = 0;
    long i = 0;
#pragma GCC unroll 4
    for (; i + LANES <= count; i += LANES) sums.whole += *(vector *)(a + i) * widen_vector(b + i);
    for (; i < count; i++) rest += a[i] * widen(b[i]);
    four sum = sums.parts[0];
#pragma GCC unroll 4
    for (int part = 1; part < LANES / 4; part++) sum += sums.parts[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]) + rest;
}
