// The CPU kernels other than training attention. Each computes what its namesake in ../reference.py does.
// Tensors are contiguous. No sum's order depends on the number of threads.

#include "vectors.h"

void head_forward(float *lse, float *picked, float *mean, const real *logits, const long *targets, long rows,
                  long columns, float scale) {
#pragma omp parallel for
    for (long row = 0; row < rows; row++) {
        const real *x = logits + row * columns;
        float top = -INFINITY, total = 0, moment = 0;
#pragma omp simd reduction(max : top)
        for (long i = 0; i < columns; i++) top = widen(x[i]) * scale > top ? widen(x[i]) * scale : top;
#pragma omp simd reduction(+ : total, moment)
        for (long i = 0; i < columns; i++) {
            float z = widen(x[i]) * scale - top, weight = exponential(z);
            total += weight;
            moment += weight * z;
        }
        lse[row] = top + logf(total);
        picked[row] = targets[row] >= 0 && targets[row] < columns ? widen(x[targets[row]]) * scale : 0;
        mean[row] = top + moment / total;
    }
}

void head_backward(real *dlogits, const real *logits, const long *targets, const float *lse, const float *mean,
                   const float *dlogp, const float *dentropy, long rows, long columns, float scale) {
#pragma omp parallel for
    for (long row = 0; row < rows; row++) {
        const real *x = logits + row * columns;
        float own_lse = lse[row], own_mean = mean[row], pull = dlogp[row], spread = dentropy ? dentropy[row] : 0;
        int target = targets[row];
#pragma omp simd
        for (int i = 0; i < (int)columns; i++) {
            float z = widen(x[i]) * scale;
            float dz = (i == target ? pull : 0) - exponential(z - own_lse) * (pull + spread * (z - own_mean));
            dlogits[row * columns + i] = narrow(dz * scale);
        }
    }
}

void rms_norm_forward(real *y, float *rstd, const real *x, const real *weight, long rows, long width, float eps,
                      float offset) {
#pragma omp parallel for
    for (long row = 0; row < rows; row++) {
        long at = row * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (long i = 0; i < width; i++) squares += widen(x[at + i]) * widen(x[at + i]);
        float factor = rstd[row] = 1 / sqrtf(squares / width + eps);
#pragma omp simd
        for (long i = 0; i < width; i++) y[at + i] = narrow(widen(x[at + i]) * factor * (widen(weight[i]) + offset));
    }
}

// `dweight` is (parts, width) zeros. Each part sums a share of the rows.
void rms_norm_backward(real *dx, float *dweight, const real *dy, const real *x, const real *weight, const float *rstd,
                       long parts, long rows, long width, float offset) {
#pragma omp parallel for
    for (long part = 0; part < parts; part++)
        for (long row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            long at = row * width;
            float factor = rstd[row], along = 0;
#pragma omp simd reduction(+ : along)
            for (long i = 0; i < width; i++) {
                float product = widen(dy[at + i]) * widen(x[at + i]) * factor;
                dweight[part * width + i] += product;
                along += product * (widen(weight[i]) + offset);
            }
            along *= factor / width;
#pragma omp simd
            for (long i = 0; i < width; i++) {
                float gain = widen(weight[i]) + offset;
                dx[at + i] = narrow((widen(dy[at + i]) * gain - widen(x[at + i]) * along) * factor);
            }
        }
}

void rope(real *out, const real *x, const float *cosines, const float *sines, long tokens, long heads, long width,
          long half, float sign) {
#pragma omp parallel for
    for (long token = 0; token < tokens; token++)
        for (long at = token * heads * width; at < (token + 1) * heads * width; at += width) {
#pragma omp simd
            for (long i = 0; i < half; i++) {
                float cosine = cosines[token * half + i], sine = sign * sines[token * half + i];
                float first = widen(x[at + i]), second = widen(x[at + half + i]);
                out[at + i] = narrow(first * cosine - second * sine);
                out[at + half + i] = narrow(second * cosine + first * sine);
            }
            for (long i = 2 * half; i < width; i++) out[at + i] = x[at + i];
        }
}

void swiglu_forward(real *y, const real *gate, const real *up, long count) {
#pragma omp parallel for simd schedule(simd : static)
    for (long i = 0; i < count; i++) y[i] = narrow(widen(gate[i]) / (1 + exponential(-widen(gate[i]))) * widen(up[i]));
}

void swiglu_backward(real *dgate, real *dup, const real *dy, const real *gate, const real *up, long count) {
#pragma omp parallel for simd schedule(simd : static)
    for (long i = 0; i < count; i++) {
        float x = widen(gate[i]), sigmoid = 1 / (1 + exponential(-x));
        dgate[i] = narrow(widen(dy[i]) * widen(up[i]) * sigmoid * (1 + x * (1 - sigmoid)));
        dup[i] = narrow(widen(dy[i]) * x * sigmoid);
    }
}

// One query against the keys in `count` pages, which lie `stride` apart. Returns the log-sum-exp.
INLINE float attend(float *out, const real *q, const real *k, const real *v, const int *pages, long count, long stride,
                    long width, float scale, float cap) {
    float query[width], scores[count], top = -1e30f, total = 0;
    for (long i = 0; i < width; i++) query[i] = widen(q[i]) * scale;
    for (long key = 0; key < count; key++) {
        scores[key] = dot(query, k + pages[key] * stride, width);
        if (cap) scores[key] = cap * tanhf(scores[key] / cap);
        top = scores[key] > top ? scores[key] : top;
    }
#pragma omp simd
    for (long key = 0; key < count; key++) scores[key] = exponential(scores[key] - top);
    for (long key = 0; key < count; key++) total += scores[key];
    float share = 1 / total;
    long i = 0;
    for (; i + 4 * LANES <= width; i += 4 * LANES) {
        vector sums[4] = {0};
        for (long key = 0; key < count; key++)
#pragma GCC unroll 4
            for (int j = 0; j < 4; j++) sums[j] += scores[key] * widen_vector(v + pages[key] * stride + i + j * LANES);
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++) ((vector *)(out + i))[j] = sums[j] * share;
    }
    for (long j = i; j < width; j++) out[j] = 0;
    for (long key = 0; key < count && i < width; key++)
        for (long j = i; j < width; j++) out[j] += scores[key] * share * widen(v[pages[key] * stride + j]);
    return top + logf(total);
}

void decode_attention(float *out, float *lse, const real *q, const real *k, const real *v, const int *table,
                      const long *rows, const long *ends, long queries, long heads, long kv_heads, long width,
                      long capacity, long window, float scale, float cap) {
#pragma omp parallel for schedule(dynamic, heads / kv_heads)
    for (long row = 0; row < queries * heads; row++) {
        long end = ends[row / heads], count = smaller(end, window), stride = kv_heads * width;
        long at = row * width, head = row % heads / (heads / kv_heads) * width;
        const int *pages = table + rows[row / heads] * capacity + end - count;
        lse[row] = width == 64  // the commonest, for which the loops then unroll
                       ? attend(out + at, q + at, k + head, v + head, pages, count, stride, 64, scale, cap)
                       : attend(out + at, q + at, k + head, v + head, pages, count, stride, width, scale, cap);
    }
}

// y = x weight^T + bias for a few rows of x, which lie across the lanes. So the weights are read as they are stored,
// where a library would first copy them into its own layout. `inputs` is even, and `outputs` a multiple of 8.
// `room` holds 32 rows of x in fp32. The result goes to `y`, or to `wide_y` if that is given.
#if defined(BF16) && defined(__AVX512BF16__)
void thin_linear(real *y, float *wide_y, void *room, const real *x, const real *weight, const real *bias, long rows,
                 long inputs, long outputs) {
    uint32_t *pairs = room;  // (inputs / 2, 32) pairs of bf16
    for (long first = 0; first < rows; first += 32) {
        long count = smaller(32, rows - first);
#pragma omp parallel for
        for (long i = 0; i < inputs; i += 2)
#pragma GCC unroll 32
            for (long row = 0; row < 32; row++)
                memcpy(pairs + 16 * i + row, x + (first + smaller(row, count - 1)) * inputs + i, 4);
#pragma omp parallel for
        for (long column = 0; column < outputs; column += 8) {
            const real *own = weight + column * inputs;
            vector sums[8][2] = {0};
            for (long i = 0; i < inputs; i += 2) {
                vector low = *(vector *)(pairs + 16 * i), high = *(vector *)(pairs + 16 * i + 16);
                __builtin_prefetch(own + 8 * (inputs + i));
#pragma GCC unroll 8
                for (int j = 0; j < 8; j++) {
                    float pair;
                    memcpy(&pair, own + j * inputs + i, 4);
                    vector spread = pair - (vector){0};
                    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums[j][0]) : "v"(low), "v"(spread));
                    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums[j][1]) : "v"(high), "v"(spread));
                }
            }
            float tile[8][32];
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) {
                float shift = bias ? widen(bias[column + j]) : 0;
                *(vector *)tile[j] = sums[j][0] + shift, *(vector *)(tile[j] + 16) = sums[j][1] + shift;
            }
            if (wide_y) {
                for (long row = 0; row < count; row++)
#pragma GCC unroll 8
                    for (int j = 0; j < 8; j++) wide_y[(first + row) * outputs + column + j] = tile[j][row];
                continue;
            }
            uint32_t rounded[4][32];  // neighbouring columns in pairs, which halves the stores
            for (int j = 0; j < 4; j++)
#pragma omp simd
                for (int row = 0; row < 32; row++)
                    rounded[j][row] = narrow(tile[2 * j][row]) | (uint32_t)narrow(tile[2 * j + 1][row]) << 16;
            for (long row = 0; row < count; row++)
#pragma GCC unroll 4
                for (int j = 0; j < 4; j++) memcpy(y + (first + row) * outputs + column + 2 * j, &rounded[j][row], 4);
        }
    }
}
#else
// A panel of rows by COLUMNS fills twelve registers. It has at most 16 rows, since a step often samples no more.
enum { VECTORS = LANES == 16 ? 1 : 2, PANEL = VECTORS * LANES, COLUMNS = 12 / VECTORS, DEPTH = 256 };

void thin_linear(real *y, float *wide_y, void *room, const real *x, const real *weight, const real *bias, long rows,
                 long inputs, long outputs) {
    float *panels = room;  // (32 / PANEL, inputs, PANEL)
    for (long first = 0; first < rows; first += 32) {
        long count = smaller(32, rows - first);
#pragma omp parallel for
        for (long i = 0; i < inputs; i++)
            for (long top = 0; top < count; top += PANEL)
                for (long row = 0; row < PANEL; row++) {
                    long source = first + smaller(top + row, count - 1);
                    panels[top * inputs + i * PANEL + row] = widen(x[source * inputs + i]);
                }
#pragma omp parallel for
        for (long column = 0; column < outputs; column += COLUMNS) {
            long width = smaller(COLUMNS, outputs - column);
            float own[COLUMNS][DEPTH], tile[COLUMNS][32] = {0};
            for (long start = 0; start < inputs; start += DEPTH) {
                long depth = smaller(DEPTH, inputs - start);
                for (long j = 0; j < COLUMNS; j++) {
                    const real *source = weight + (column + smaller(j, width - 1)) * inputs + start;
#pragma omp simd
                    for (long i = 0; i < depth; i++) own[j][i] = widen(source[i]);
                }
                const real *next = weight + (column + COLUMNS) * inputs + COLUMNS * start;
                for (long top = 0; top < count; top += PANEL) {
                    const vector *values = (vector *)(panels + top * inputs + start * PANEL);
                    vector sums[COLUMNS][VECTORS] = {0};
                    for (long i = 0; i < depth; i++) {
                        __builtin_prefetch(next + COLUMNS * i);
#pragma GCC unroll 12
                        for (int j = 0; j < COLUMNS; j++)
#pragma GCC unroll 2
                            for (int v = 0; v < VECTORS; v++) sums[j][v] += values[VECTORS * i + v] * own[j][i];
                    }
#pragma GCC unroll 12
                    for (int j = 0; j < COLUMNS; j++)
#pragma GCC unroll 2
                        for (int v = 0; v < VECTORS; v++) ((vector *)(tile[j] + top))[v] += sums[j][v];
                }
            }
            for (long j = 0; j < width; j++) {
                float shift = bias ? widen(bias[column + j]) : 0;
                for (long row = 0, at = first * outputs + column + j; row < count; row++, at += outputs)
                    if (wide_y) wide_y[at] = tile[j][row] + shift;
                    else y[at] = narrow(tile[j][row] + shift);
            }
        }
    }
}
#endif
