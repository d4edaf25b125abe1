// Definitions that all kernels share. No header is included, so that NVRTC needs no toolkit.
//
// A block has THREADS threads, except in fused attention. No float sum uses atomics, so results are deterministic. A
// tensor has fewer than 2^31 elements, and an absent tensor is a null pointer. In names, "slope" and the prefix "of_"
// usually mean a gradient, and "pitch" is a row stride.

typedef unsigned Index;
#define KERNEL extern "C" __global__ __launch_bounds__(256) void
#define INLINE __device__ __forceinline__
#define IN const float *__restrict__
#define OUT float *__restrict__
#define INDICES const Index *__restrict__

enum : Index { THREADS = 256, LANES = 32, WARPS = THREADS / LANES, PER_THREAD = 4 };

// Integer division by a multiplication and a shift, which is several times faster than dividing.
struct Divisor {
    Index value, magic, shift;
    INLINE Index quotient(Index n) const { return (__umulhi(n, magic) + n) >> shift; }
    INLINE Index remainder(Index n) const { return n - quotient(n) * value; }
    // Replaces n with the quotient, and returns the remainder.
    INLINE Index take(Index &n) const {
        Index whole = quotient(n), rest = n - whole * value;
        n = whole;
        return rest;
    }
};

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Index lane() { return threadIdx.x % LANES; }
INLINE Index warp() { return blockIdx.x * WARPS + threadIdx.x / LANES; }

// Calls `work` on this thread's indices below `count`. Checking bounds only once lets the loads overlap.
template <class Work> INLINE void for_each(Index count, Work work) {
    Index first = blockIdx.x * THREADS * PER_THREAD + threadIdx.x;
    if (first + (PER_THREAD - 1) * THREADS < count) {
#pragma unroll
        for (Index turn = 0; turn < PER_THREAD; turn++) work(first + turn * THREADS);
    } else {
        for (Index index = first; index < count; index += THREADS) work(index);
    }
}

// Divides a range among the lanes of a warp.
template <class Work> INLINE void by_lanes(Index start, Index end, Work work) {
    Index index = start + lane();
    for (; index + 3 * LANES < end; index += 4 * LANES) {
#pragma unroll
        for (Index turn = 0; turn < 4; turn++) work(index + turn * LANES);
    }
    for (; index < end; index += LANES) work(index);
}

// Sums over a warp. Every lane must call it, and every lane gets the sum.
template <class Number> INLINE Number warp_sum(Number value) {
    for (int distance = LANES / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// Sums over a block. Every thread must call it, and every thread gets the sum.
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

// Rounds to nearest, ties to even. NaN is handled separately, since rounding could turn it into an infinity.
INLINE Index to_bf16(float value) {
    Index bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
// A word holds two bfloat16 numbers, and the first is its low half.
INLINE float low_half(Index word) { return __uint_as_float(word << 16); }
INLINE float high_half(Index word) { return __uint_as_float(word & 0xffff0000u); }

// The eight consecutive elements that one thread handles, in a launch with Grid::Eights.
struct Eight { float at[8]; };
INLINE Index first_of_eight(Index block) { return 8 * (block * THREADS + threadIdx.x); }

// A tensor of floats or of bfloat16.
struct Values {
    void *start;
    Index is_bf16;

    INLINE float at(Index i) const { return is_bf16 ? low_half(((unsigned short *)start)[i]) : ((float *)start)[i]; }
    INLINE void set(Index i, float value) const {
        if (is_bf16) ((unsigned short *)start)[i] = to_bf16(value);
        else ((float *)start)[i] = value;
    }

    // A pointer for vectorised access to eight elements, or null if they are misaligned or reach past `end`.
    INLINE float4 *vectors(Index first, Index end) const {
        char *place = (char *)start + (unsigned long long)first * (is_bf16 ? 2 : 4);
        return first + 8 <= end && (unsigned long long)place % 16 == 0 ? (float4 *)place : nullptr;
    }

    // Loads eight elements. Elements from `end` on read as zero.
    INLINE Eight eight(Index first, Index end) const {
        Eight all;
        if (const float4 *place = vectors(first, end)) {
            float4 low = place[0];
            if (!is_bf16) {
                float4 high = place[1];
                return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
            }
            float words[4] = {low.x, low.y, low.z, low.w};
#pragma unroll
            for (Index i = 0; i < 8; i++) all.at[i] = i % 2 ? high_half(__float_as_uint(words[i / 2])) : low_half(__float_as_uint(words[i / 2]));
        } else {
#pragma unroll
            for (Index i = 0; i < 8; i++) all.at[i] = first + i < end ? at(first + i) : 0;
        }
        return all;
    }

    INLINE void set_eight(Index first, Index end, const Eight &all) const {
        float4 *place = vectors(first, end);
        auto word = [&](Index i) { return __uint_as_float(to_bf16(all.at[i]) | to_bf16(all.at[i + 1]) << 16); };
        if (!place) {
#pragma unroll
            for (Index i = 0; i < 8; i++)
                if (first + i < end) set(first + i, all.at[i]);
        } else if (is_bf16) {
            *place = make_float4(word(0), word(2), word(4), word(6));
        } else {
            place[0] = make_float4(all.at[0], all.at[1], all.at[2], all.at[3]);
            place[1] = make_float4(all.at[4], all.at[5], all.at[6], all.at[7]);
        }
    }
};

INLINE Values floats(const float *start) { return {(void *)start, 0}; }

// In a multi-tensor launch, the index of this block's tensor. `pieces` must be sorted by first_block.
template <class Piece> INLINE Index own_piece(const Piece *pieces, Index count) {
    Index own = 0;
    for (Index step = 128; step; step /= 2)
        if (own + step < count && pieces[own + step].first_block <= blockIdx.x) own += step;
    return own;
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

struct Activation {
    enum Kind : Index { IDENTITY, RELU, GELU, ELU, TANH, SILU, GELU_TANH, MISH, LEAKY_RELU, SOFTPLUS } kind;
    float alpha;

    static INLINE float normal_share(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }
    static INLINE float cubic_gate(float x) { return sigmoid(x * (1.5957691f + 0.07135481f * x * x)); }
    static INLINE float mish_gate(float x) { return tanhf(log1pf(expf(x))); }

    // The comparisons are written so that NaN propagates.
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
        case SOFTPLUS: return softplus(x);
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
        case SOFTPLUS: return sigmoid(x);
        default: return 1;
        }
    }
};

// The dropout mask of one plane (an example or an attention head). It hashes as cpu/dropout.rs does, to match the CPU.
struct Mask {
    Index low, high, limit;
    float kept;

    INLINE float factor(Index place) const {
        if (!limit) return kept;
        Index bits = low + place;
        bits = ((bits ^ (bits >> 16)) * 0x7feb352du) ^ high;
        bits = (bits ^ (bits >> 15)) * 0x846ca68bu;
        return bits < limit ? 0 : kept;
    }
};

// An element is dropped if its hash is below `limit`, and else multiplied by `kept`. Null `keys` turn dropout off.
struct Dropout {
    Index limit;
    float kept;

    INLINE Mask mask(INDICES keys, Index plane) const {
        return keys ? Mask{keys[2 * plane], keys[2 * plane + 1], limit, kept} : Mask{0, 0, 0, 1};
    }
    INLINE float factor(INDICES keys, Index plane, Index place) const { return mask(keys, plane).factor(place); }
};
