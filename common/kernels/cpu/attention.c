// Flash attention over the spans of a pack, forward and backward. ../flash.py has the contract and a reference kernel.
//
// The queries of all heads that share a key head are taken BLOCK at a time, and lie across the vector lanes. Scores
// are then (keys, BLOCK), so a softmax needs no sum across lanes, and every product is one routine, `multiply`.

#include "vectors.h"

enum { VECTORS = LANES == 16 ? 4 : 2, BLOCK = VECTORS * LANES, KEYS = 64 };

typedef struct {
    const int32_t *query_ends, *key_ends;
    long tokens, heads, kv_heads, width, window;
} Shape;

typedef struct {
    long count;      // of real queries. The rest repeat the last one's place, with values of 0.
    long at[BLOCK];  // in q and out
    long lse_at[BLOCK];
    int first_key[BLOCK], last_key[BLOCK];
} Queries;

// Block `index` of a span's queries. Its count is not positive if there is no such block.
static Queries find_queries(const Shape *shape, long span, long kv_head, long index) {
    long group = shape->heads / shape->kv_heads, start = shape->query_ends[span], end = shape->query_ends[span + 1];
    Queries queries = {smaller(BLOCK, (end - start) * group - index * BLOCK)};
    for (long lane = 0; lane < BLOCK && queries.count > 0; lane++) {
        int row = index * BLOCK + smaller(lane, queries.count - 1);
        long token = start + row / (int)group, head = kv_head * group + row % (int)group;
        queries.at[lane] = (token * shape->heads + head) * shape->width;
        queries.lse_at[lane] = head * shape->tokens + token;
        queries.last_key[lane] = shape->key_ends[span + 1] - (end - token);
        queries.first_key[lane] = larger(shape->key_ends[span], queries.last_key[lane] + 1 - shape->window);
    }
    return queries;
}

// (BLOCK, stride) and its transpose, padded with zeros.
static void read_queries(float *rows, float *lanes, long stride, const real *source, const Queries *queries,
                         long width, float scale) {
    memset(rows, 0, BLOCK * stride * sizeof(float));
    for (long lane = 0; lane < queries->count; lane++)
#pragma omp simd
        for (long i = 0; i < width; i++) rows[lane * stride + i] = widen(source[queries->at[lane] + i]) * scale;
    for (long i = 0; i < width; i++)
#pragma GCC unroll 8
        for (long lane = 0; lane < BLOCK; lane++) lanes[i * BLOCK + lane] = rows[lane * stride + i];
}

static void write_queries(real *target, const float *lanes, const Queries *queries, long width, const float *scales) {
    real rounded[width][BLOCK];
    for (long i = 0; i < width; i++)
#pragma omp simd
        for (long lane = 0; lane < BLOCK; lane++) rounded[i][lane] = narrow(lanes[i * BLOCK + lane] * scales[lane]);
    for (long lane = 0; lane < queries->count; lane++)
#pragma GCC unroll 8
        for (long i = 0; i < width; i++) target[queries->at[lane] + i] = rounded[i][lane];
}

static void read_keys(float *rows, const real *source, long count, const Shape *shape) {
    long width = shape->width, stride = shape->kv_heads * width;
    for (long key = 0; key < count; key++)
#pragma omp simd
        for (long i = 0; i < width; i++) rows[key * width + i] = widen(source[key * stride + i]);
}

// c (rows, BLOCK) = a (rows, depth) b (depth, BLOCK), or += if `add`. Each `_step` leads from an entry to the next.
__attribute__((noinline)) static void multiply(float *c, long c_step, const float *a, long row_step, long depth_step,
                                               const float *b, long b_step, long rows, long depth, int add) {
    for (long row = 0; row < rows; row += 4) {
        vector sums[4][VECTORS] = {0};
#pragma GCC unroll 4
        for (long p = 0; p < depth; p++)
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++)
#pragma GCC unroll 4
                for (int j = 0; j < VECTORS; j++) {
                    float factor = a[smaller(row + i, rows - 1) * row_step + p * depth_step];
                    sums[i][j] += factor * ((vector *)(b + p * b_step))[j];
                }
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
#pragma GCC unroll 4
            for (int j = 0; j < VECTORS; j++) {
                vector *target = (vector *)(c + (row + i) * c_step) + j;
                if (row + i < rows && add) sums[i][j] += *target;
                if (row + i < rows) *target = sums[i][j];
            }
    }
}

// (count, BLOCK) for the keys from `start`, with -inf where a query cannot see a key.
static void score(float *scores, const float *keys, const float *q, const Queries *queries, int start, long count,
                  long width) {
    multiply(scores, BLOCK, keys, width, 1, q, BLOCK, count, width, 0);
    for (int key = start; key < start + count; key++, scores += BLOCK)
#pragma omp simd
        for (long lane = 0; lane < BLOCK; lane++) {
            int hidden = (key < queries->first_key[lane]) | (key > queries->last_key[lane]);
            scores[lane] = hidden ? -INFINITY : scores[lane];
        }
}

#define ALIGNED __attribute__((aligned(64)))

void attention_forward(real *out, float *lse, const real *q, const real *k, const real *v, const int32_t *query_ends,
                       const int32_t *key_ends, long spans, long max_queries, long tokens, long heads, long kv_heads,
                       long width, long window, float scale) {
    Shape shape = {query_ends, key_ends, tokens, heads, kv_heads, width, window};
    long blocks = (max_queries * (heads / kv_heads) + BLOCK - 1) / BLOCK;
#pragma omp parallel for schedule(dynamic)
    for (long task = 0; task < spans * kv_heads * blocks; task++) {
        long kv_head = task / blocks % kv_heads;
        Queries queries = find_queries(&shape, task / blocks / kv_heads, kv_head, task % blocks);
        if (queries.count <= 0) continue;
        ALIGNED float q_lanes[width * BLOCK], sum[width * BLOCK], rows[larger(KEYS, BLOCK) * width];
        ALIGNED float scores[KEYS * BLOCK], top[BLOCK], total[BLOCK], fade[BLOCK];
        read_queries(rows, q_lanes, width, q, &queries, width, scale);
        memset(sum, 0, sizeof sum);
        for (long lane = 0; lane < BLOCK; lane++) top[lane] = -1e30f, total[lane] = 0;

        for (long start = queries.first_key[0], end = queries.last_key[BLOCK - 1] + 1; start < end; start += KEYS) {
            long count = smaller(KEYS, end - start), at = (start * kv_heads + kv_head) * width;
            read_keys(rows, k + at, count, &shape);
            score(scores, rows, q_lanes, &queries, start, count, width);
            memcpy(fade, top, sizeof top);
            for (float *row = scores; row < scores + count * BLOCK; row += BLOCK)
#pragma omp simd
                for (long lane = 0; lane < BLOCK; lane++) top[lane] = row[lane] > top[lane] ? row[lane] : top[lane];
#pragma omp simd
            for (long lane = 0; lane < BLOCK; lane++) total[lane] *= fade[lane] = exponential(fade[lane] - top[lane]);
            for (float *row = sum; row < sum + width * BLOCK; row += BLOCK)
#pragma omp simd
                for (long lane = 0; lane < BLOCK; lane++) row[lane] *= fade[lane];
            for (float *row = scores; row < scores + count * BLOCK; row += BLOCK)
#pragma omp simd
                for (long lane = 0; lane < BLOCK; lane++) total[lane] += row[lane] = exponential(row[lane] - top[lane]);
            read_keys(rows, v + at, count, &shape);
            multiply(sum, BLOCK, rows, 1, width, scores, BLOCK, width, count, 1);
        }
        for (long lane = 0; lane < BLOCK; lane++) {
            if (lane < queries.count) lse[queries.lse_at[lane]] = top[lane] + logf(total[lane]);
            fade[lane] = 1 / total[lane];
        }
        write_queries(out, sum, &queries, width, fade);
    }
}

// `dk` and `dv` are zeros, and their last dimension, `stride`, is `width` padded to a multiple of BLOCK. One thread
// does all of a span's work on one key head, so no two add to the same place.
void attention_backward(real *dq, float *dk, float *dv, const real *dout, const real *q, const real *k, const real *v,
                        const real *out, const float *lse, long stride, const int32_t *query_ends,
                        const int32_t *key_ends, long spans, long max_queries, long tokens, long heads, long kv_heads,
                        long width, long window, float scale) {
    Shape shape = {query_ends, key_ends, tokens, heads, kv_heads, width, window};
#pragma omp parallel for schedule(dynamic)
    for (long task = 0; task < spans * kv_heads; task++)
        for (long index = 0; index * BLOCK < max_queries * (heads / kv_heads); index++) {
            long kv_head = task % kv_heads;
            Queries queries = find_queries(&shape, task / kv_heads, kv_head, index);
            if (queries.count <= 0) break;
            ALIGNED float q_rows[BLOCK * stride], q_lanes[width * BLOCK], keys[KEYS * width], values[KEYS * width];
            ALIGNED float dout_rows[BLOCK * stride], dout_lanes[width * BLOCK], sum[width * BLOCK];
            ALIGNED float weights[KEYS * BLOCK], dscores[KEYS * BLOCK], own_lse[BLOCK], mean[BLOCK], scales[BLOCK];
            read_queries(q_rows, q_lanes, stride, q, &queries, width, scale);
            read_queries(dout_rows, dout_lanes, stride, dout, &queries, width, 1);
            memset(sum, 0, sizeof sum);
            for (long lane = 0; lane < BLOCK; lane++) {
                own_lse[lane] = lane < queries.count ? lse[queries.lse_at[lane]] : INFINITY;
                mean[lane] = dot(dout_rows + lane * stride, out + queries.at[lane], width);
                scales[lane] = scale;
            }

            for (long start = queries.first_key[0], end = queries.last_key[BLOCK - 1] + 1; start < end; start += KEYS) {
                long count = smaller(KEYS, end - start), key = start * kv_heads + kv_head;
                read_keys(keys, k + key * width, count, &shape);
                read_keys(values, v + key * width, count, &shape);
                score(weights, keys, q_lanes, &queries, start, count, width);
                multiply(dscores, BLOCK, values, width, 1, dout_lanes, BLOCK, count, width, 0);
                for (long at = 0; at < count * BLOCK; at += BLOCK)
#pragma omp simd
                    for (long lane = 0; lane < BLOCK; lane++) {
                        weights[at + lane] = exponential(weights[at + lane] - own_lse[lane]);
                        dscores[at + lane] = weights[at + lane] * (dscores[at + lane] - mean[lane]);
                    }
                multiply(sum, BLOCK, keys, 1, width, dscores, BLOCK, width, count, 1);
                for (long i = 0, at = key * stride, step = kv_heads * stride; i < width; i += BLOCK) {
                    multiply(dk + at + i, step, dscores, BLOCK, 1, q_rows + i, stride, count, queries.count, 1);
                    multiply(dv + at + i, step, weights, BLOCK, 1, dout_rows + i, stride, count, queries.count, 1);
                }
            }
            write_queries(dq, sum, &queries, width, scales);
        }
}
