// What all kernels share. No header is included, so that NVRTC needs no toolkit.
//
// Every block has THREADS threads. No sum of floats uses an atomic, so results do not vary from
// run to run. A tensor has fewer than 2^31 elements, and one that is absent is a null pointer.

typedef unsigned Index;
#define KERNEL extern "C" __global__ __launch_bounds__(256) void
#define INLINE __device__ __forceinline__
#define IN const float *__restrict__
#define OUT float *__restrict__
#define INDICES const Index *__restrict__

enum : Index { THREADS = 256, LANES = 32, WARPS = THREADS / LANES, PER_THREAD = 4 };

// Division by a multiplication and a shift, which is several times as fast.
struct Divisor {
    Index value, magic, shift;
    INLINE Index quotient(Index n) const { return (__umulhi(n, magic) + n) >> shift; }
    INLINE Index remainder(Index n) const { return n - quotient(n) * value; }
    // Divides n, and returns what is left over.
    INLINE Index take(Index &n) const {
        Index whole = quotient(n), rest = n - whole * value;
        n = whole;
        return rest;
    }
};

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Index lane() { return threadIdx.x % LANES; }
INLINE Index warp() { return blockIdx.x * WARPS + threadIdx.x / LANES; }

// For Grid::Elements. Whole blocks test no bound, so a thread has all its loads under way at once.
template <class Work> INLINE void for_each(Index count, Work work) {
    Index first = blockIdx.x * THREADS * PER_THREAD + threadIdx.x;
    if (first + (PER_THREAD - 1) * THREADS < count) {
#pragma unroll
        for (Index turn = 0; turn < PER_THREAD; turn++) work(first + turn * THREADS);
    } else {
        for (Index index = first; index < count; index += THREADS) work(index);
    }
}

// Shares a range among the lanes of a warp.
template <class Work> INLINE void by_lanes(Index start, Index end, Work work) {
    Index index = start + lane();
    for (; index + 3 * LANES < end; index += 4 * LANES) {
#pragma unroll
        for (Index turn = 0; turn < 4; turn++) work(index + turn * LANES);
    }
    for (; index < end; index += LANES) work(index);
}

// All lanes call it, and all get the sum.
template <class Number> INLINE Number warp_sum(Number value) {
    for (int distance = LANES / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// The same for all threads of a block.
template <class Number> INLINE Number block_sum(Number value) {
    __shared__ Number of_warps[WARPS];
    value = warp_sum(value);
    __syncthreads();
    if (lane() == 0) of_warps[threadIdx.x / LANES] = value;
    __syncthreads();
    Number sum = 0;
    for (Index index = 0; index < WARPS; index++) sum += of_warps[index];
    return sum;
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

struct Activation {
    enum Kind : Index { IDENTITY, RELU, GELU, ELU, TANH, SILU, GELU_TANH, MISH, LEAKY_RELU } kind;
    float alpha;

    static INLINE float normal_share(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }
    static INLINE float cubic_gate(float x) { return sigmoid(x * (1.5957691f + 0.07135481f * x * x)); }
    static INLINE float mish_gate(float x) { return tanhf(log1pf(expf(x))); }

    // The comparisons are such that a NaN stays one.
    INLINE float of(float x) const {
        switch (kind) {
        case RELU: return x <= 0 ? 0 : x;
        case GELU: return x * normal_share(x);
        case ELU: return x > 0 ? x : alpha * expm1f(x);
        case TANH: return tanhf(x);
        case SILU: return x * sigmoid(x);
        case GELU_TANH: return x * cubic_gate(x);
        case MISH: return x * mish_gate(x);
        case LEAKY_RELU: return x > 0 ? x : alpha * x;
        default: return x;
        }
    }

    INLINE float slope(float x) const {
        switch (kind) {
        case RELU: return x > 0 ? 1 : 0;
        case GELU: return normal_share(x) + x * 0.39894228f * expf(-0.5f * x * x);
        case ELU: return x > 0 ? 1 : alpha * expf(x);
        case TANH: return 1 - tanhf(x) * tanhf(x);
        case SILU: return sigmoid(x) * (1 + x * (1 - sigmoid(x)));
        case GELU_TANH: return cubic_gate(x) * (1 + x * (1 - cubic_gate(x)) * (1.5957691f + 0.21406444f * x * x));
        case MISH: return mish_gate(x) + x * sigmoid(x) * (1 - mish_gate(x) * mish_gate(x));
        case LEAKY_RELU: return x > 0 ? 1 : alpha;
        default: return 1;
        }
    }
};

// The hash of cpu/dropout.rs, so that every device drops the same elements.
struct Dropout {
    Index limit;
    float kept;

    INLINE float factor(INDICES keys, Index plane, Index place) const {
        if (!keys) return 1;
        Index bits = keys[2 * plane] + place;
        bits = ((bits ^ (bits >> 16)) * 0x7feb352du) ^ keys[2 * plane + 1];
        bits = (bits ^ (bits >> 15)) * 0x846ca68bu;
        return bits < limit ? 0 : kept;
    }
};
