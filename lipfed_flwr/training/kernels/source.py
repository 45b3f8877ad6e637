"""The C kernel. It is a string, since Flower's app bundle keeps only Python files.

Sizes are macros, so that the compiler can hold a block of sums in registers. It works in
a `Scratch` that the caller aligns and fills with zeros. Whole vectors are read and written only
there, so none crosses the end of a tensor.
"""

# Macros: INPUTS and OUTPUTS (channels), HEIGHT, WIDTH, SIDE (of the filter), PAD_Y, PAD_X, RELU,
# CEIL (pooling's ceil_mode) and PLANAR (the result is channels-first). Images and filters are
# channels-last.
CONVOLVE_AND_POOL = r"""
/* The width of a vector changes no sum's order. A wide one would be mostly empty on few channels. */
#if defined __AVX512F__ && OUTPUTS > 8 && INPUTS > 8
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif
typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef float UnalignedFloats __attribute__((vector_size(4 * LANES), may_alias, aligned(4)));
typedef int Ints __attribute__((vector_size(4 * LANES), may_alias));
typedef __INT64_TYPE__ Size;

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define SELECT(mask, a, b) (((mask) & (Ints)(a)) | (~(mask) & (Ints)(b)))
#define FOR(i, n) for (Size i = 0; i < (n); i++)
#define UNROLLED(i, n) _Pragma("GCC unroll 32") FOR(i, n)
#define ROLLED(i, n) _Pragma("GCC unroll 1") FOR(i, n)
#define COPY(to, from, floats) __builtin_memcpy(to, from, sizeof(float) * (floats))

#define ROWS (HEIGHT + 2 * PAD_Y - SIDE + 1)
#define COLUMNS (WIDTH + 2 * PAD_X - SIDE + 1)
#define POOLED_HEIGHT ((ROWS + CEIL) / 2)
#define POOLED_WIDTH ((COLUMNS + CEIL) / 2)
/* A last window may hang over the edge. It reads zeros there, which never win. */
#define HANGS(side) (CEIL && (side) % 2)
#define PADDED_HEIGHT (HEIGHT + 2 * PAD_Y + HANGS(ROWS))
#define PADDED_WIDTH (WIDTH + 2 * PAD_X + HANGS(COLUMNS))
#define PIXELS (PADDED_HEIGHT * PADDED_WIDTH)
#define WINDOWS (POOLED_HEIGHT * POOLED_WIDTH)
#define IMAGE_ROW (PADDED_WIDTH * INPUTS)
#define FILTER_ROW (SIDE * INPUTS)
#define TAPS (SIDE * FILTER_ROW)
#define INPUT_VECTORS CEIL_DIV(INPUTS, LANES)
#define OUTPUT_VECTORS CEIL_DIV(OUTPUTS, LANES)
#define ROW_VECTORS CEIL_DIV(FILTER_ROW, LANES)
#define RESULT_AT(window, o) (PLANAR ? (o) * WINDOWS + (window) : (window) * OUTPUTS + (o))

/* A block has 8 or 12 sums: enough to hide the latency, and few enough for 16 registers. */
#define BLOCK_VECTORS (OUTPUT_VECTORS % 2 ? 1 : 2)
#define BLOCK_WINDOWS MIN(POOLED_WIDTH, BLOCK_VECTORS == 1 ? 3 : 1)
#define BLOCKS (OUTPUT_VECTORS / BLOCK_VECTORS)
#define BLOCK_LANES (BLOCK_VECTORS * LANES)
#define PATCH_VECTORS (SIDE * ROW_VECTORS)
#define CHUNKS CEIL_DIV(PATCH_VECTORS, 12)
#define CHUNK_VECTORS CEIL_DIV(PATCH_VECTORS, CHUNKS)

/* A window's winner is 2 * row + column, or has this bit if ReLU stops its gradient. */
#define STOPPED 4

typedef struct {
    union {
        struct {
            Floats filters[BLOCKS][TAPS][BLOCK_VECTORS], bias[BLOCKS][BLOCK_VECTORS];
            Floats pooled[WINDOWS][BLOCKS * BLOCK_VECTORS];
            Ints winners[WINDOWS][BLOCKS * BLOCK_VECTORS];
        } forward;
        struct {
            Floats filters[OUTPUTS][SIDE][SIDE * INPUT_VECTORS];
            Floats d_filters[OUTPUTS][CHUNKS * CHUNK_VECTORS], d_image[PIXELS * INPUT_VECTORS];
            float slopes[WINDOWS];
            int pixels[WINDOWS], corners[WINDOWS];
        } backward;
    };
    /* The spare rows and vector are read into sums that are thrown away. */
    float image[CEIL_DIV(CHUNKS, ROW_VECTORS) * IMAGE_ROW + PIXELS * INPUTS + LANES];
} Scratch;

Size scratch_bytes(void) { return sizeof(Scratch); }

static void load_image(Scratch *s, const float *image) {
    ROLLED(y, HEIGHT)
        COPY(s->image + (y + PAD_Y) * IMAGE_ROW + PAD_X * INPUTS, image + y * WIDTH * INPUTS,
             WIDTH * INPUTS);
}

__attribute__((always_inline))
static inline void forward_block(Scratch *s, Size block, Size y, Size x, int keep_winners) {
    Floats sums[BLOCK_WINDOWS][4][BLOCK_VECTORS];
    UNROLLED(w, BLOCK_WINDOWS) UNROLLED(p, 4) UNROLLED(v, BLOCK_VECTORS)
        sums[w][p][v] = s->forward.bias[block][v];
    ROLLED(tap, FILTER_ROW) {
        const float *in = s->image + 2 * y * IMAGE_ROW + 2 * x * INPUTS + tap;
        __asm__("" : "+r"(in)); /* or GCC keeps pixels for the next tap, and spills the sums */
        /* Volatile, or GCC loads a filter again for every sum. */
        const volatile Floats *column = s->forward.filters[block][tap];
        Floats filter[SIDE][BLOCK_VECTORS];
        /* Each pixel is loaded once, for both rows of a window. */
        UNROLLED(row, SIDE + 1) {
            if (row < SIDE) UNROLLED(v, BLOCK_VECTORS)
                filter[row][v] = column[row * FILTER_ROW * BLOCK_VECTORS + v];
            UNROLLED(i, 2 * BLOCK_WINDOWS) UNROLLED(v, BLOCK_VECTORS) {
                float pixel = in[row * IMAGE_ROW + i * INPUTS];
                if (row < SIDE) sums[i / 2][i % 2][v] += filter[row][v] * pixel;
                if (row > 0) sums[i / 2][2 + i % 2][v] += filter[row - 1][v] * pixel;
            }
        }
    }
    UNROLLED(w, BLOCK_WINDOWS) UNROLLED(v, BLOCK_VECTORS) {
        Floats best = sums[w][0][v];
        Ints winner = {0};
        UNROLLED(p, 3) {
            if (HANGS(ROWS) && 2 * y + (p + 1) / 2 == ROWS) continue;
            if (HANGS(COLUMNS) && 2 * (x + w) + (p + 1) % 2 == COLUMNS) continue;
            Floats next = sums[w][p + 1][v];
            Ints wins = (next > best) | (next != next); /* as in PyTorch, NaN wins */
            best = (Floats)SELECT(wins, next, best);
            winner = SELECT(wins, (Ints){0} + (int)(p + 1), winner);
        }
        if (RELU) {
            Ints stopped = best <= (Floats){0};
            best = (Floats)(~stopped & (Ints)best);
            winner |= stopped & STOPPED;
        }
        Size window = y * POOLED_WIDTH + x + w;
        s->forward.pooled[window][block * BLOCK_VECTORS + v] = best;
        if (keep_winners) s->forward.winners[window][block * BLOCK_VECTORS + v] = winner;
    }
}

/* `bias` and `winners` may be null. */
void forward(Scratch *restrict s, Size count, const float *images, const float *filters,
             const float *bias, float *restrict results, unsigned char *restrict winners) {
    ROLLED(o, OUTPUTS) {
        ROLLED(tap, TAPS)
            ((float *)s->forward.filters[o / BLOCK_LANES][tap])[o % BLOCK_LANES] =
                filters[o * TAPS + tap];
        if (bias) ((float *)s->forward.bias)[o] = bias[o];
    }
    FOR(n, count) {
        load_image(s, images + n * HEIGHT * WIDTH * INPUTS);
        /* The last block of a row overlaps the one before, so that every block is whole. */
        ROLLED(block, BLOCKS) ROLLED(y, POOLED_HEIGHT)
            ROLLED(x, CEIL_DIV(POOLED_WIDTH, BLOCK_WINDOWS))
                forward_block(s, block, y, MIN(x * BLOCK_WINDOWS, POOLED_WIDTH - BLOCK_WINDOWS),
                              winners != 0);
        float *result = results + n * WINDOWS * OUTPUTS;
        ROLLED(window, WINDOWS) {
            const float *pooled = (float *)s->forward.pooled[window];
            if (PLANAR) FOR(o, OUTPUTS) result[RESULT_AT(window, o)] = pooled[o];
            else COPY(result + window * OUTPUTS, pooled, OUTPUTS);
        }
        if (winners) FOR(i, WINDOWS * BLOCKS * BLOCK_LANES)
            winners[n * WINDOWS * BLOCKS * BLOCK_LANES + i] = ((int *)s->forward.winners)[i];
    }
}

Size winner_bytes(void) { return WINDOWS * BLOCKS * BLOCK_LANES; }

/* List a channel's winners that have a gradient. A branch here would be mispredicted. */
static inline Size list_winners(Scratch *s, Size o, const float *d_result,
                                const unsigned char *winners) {
    static const int offsets[2 * STOPPED] = {0, 1, PADDED_WIDTH, PADDED_WIDTH + 1};
    Size listed = 0;
    _Pragma("GCC unroll 4") FOR(window, WINDOWS) {
        Size winner = winners[window * BLOCKS * BLOCK_LANES + o];
        float slope = d_result[RESULT_AT(window, o)];
        s->backward.slopes[listed] = slope;
        s->backward.pixels[listed] = s->backward.corners[window] + offsets[winner];
        listed += RELU ? winner < STOPPED : slope != 0;
    }
    return listed;
}

/* Returns the gradient of the bias. */
static inline float add_to_filter(Scratch *s, Size o, Size listed) {
    float d_bias = 0;
    UNROLLED(chunk, CHUNKS) {
        Floats sums[CHUNK_VECTORS];
        UNROLLED(v, CHUNK_VECTORS) sums[v] = (Floats){0};
        ROLLED(i, listed) {
            const float *patch = s->image + (Size)s->backward.pixels[i] * INPUTS;
            float slope = s->backward.slopes[i];
            if (chunk == 0) d_bias += slope;
            UNROLLED(v, CHUNK_VECTORS) {
                Size at = chunk * CHUNK_VECTORS + v;
                sums[v] += slope * *(const UnalignedFloats *)(
                    patch + at / ROW_VECTORS * IMAGE_ROW + at % ROW_VECTORS * LANES);
            }
        }
        UNROLLED(v, CHUNK_VECTORS) s->backward.d_filters[o][chunk * CHUNK_VECTORS + v] += sums[v];
    }
    return d_bias;
}

/* Pixels are padded to whole vectors here, since a load across two recent stores stalls. */
static inline void add_to_image(Scratch *s, Size o, Size listed) {
    ROLLED(i, listed) {
        Floats *patch = s->backward.d_image + (Size)s->backward.pixels[i] * INPUT_VECTORS;
        float slope = s->backward.slopes[i];
        __asm__("" : "+r"(patch)); /* or GCC computes every address below on its own */
        UNROLLED(row, SIDE) UNROLLED(v, SIDE * INPUT_VECTORS)
            patch[row * PADDED_WIDTH * INPUT_VECTORS + v] += slope * s->backward.filters[o][row][v];
    }
}

/* `d_images` may be null. `d_bias` starts at zero. */
void backward(Scratch *restrict s, Size count, const float *images, const float *filters,
              const unsigned char *winners, const float *d_results, float *d_images,
              float *d_filters, float *d_bias) {
    ROLLED(y, POOLED_HEIGHT) ROLLED(x, POOLED_WIDTH)
        s->backward.corners[y * POOLED_WIDTH + x] = 2 * y * PADDED_WIDTH + 2 * x;
    if (d_images) ROLLED(i, OUTPUTS * SIDE * SIDE)
        COPY((Floats *)s->backward.filters + i * INPUT_VECTORS, filters + i * INPUTS, INPUTS);
    FOR(n, count) {
        load_image(s, images + n * HEIGHT * WIDTH * INPUTS);
        ROLLED(o, OUTPUTS) {
            Size listed = list_winners(s, o, d_results + n * WINDOWS * OUTPUTS,
                                       winners + n * WINDOWS * BLOCKS * BLOCK_LANES);
            d_bias[o] += add_to_filter(s, o, listed);
            if (d_images) add_to_image(s, o, listed);
        }
        if (!d_images) continue;
        ROLLED(y, HEIGHT) ROLLED(x, WIDTH)
            COPY(d_images + ((n * HEIGHT + y) * WIDTH + x) * INPUTS,
                 s->backward.d_image + ((y + PAD_Y) * PADDED_WIDTH + x + PAD_X) * INPUT_VECTORS,
                 INPUTS);
        __builtin_memset(s->backward.d_image, 0, sizeof s->backward.d_image);
    }
    ROLLED(o, OUTPUTS) ROLLED(row, SIDE)
        COPY(d_filters + o * TAPS + row * FILTER_ROW, s->backward.d_filters[o] + row * ROW_VECTORS,
             FILTER_ROW);
}
"""
