// Sums over many tensors at once, in double precision, where the square of no float overflows.

struct Piece {
    const float *values;
    double factor;
    Index len, is_squared;
};

// A block takes one piece.
KERNEL sum_tensors(const Piece *__restrict__ pieces, double *__restrict__ sums) {
    Piece piece = pieces[blockIdx.x];
    double sum = 0;
#pragma unroll 4
    for (Index i = threadIdx.x; i < piece.len; i += THREADS) {
        double value = piece.values[i];
        sum += piece.is_squared ? value * value : value;
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum * piece.factor;
}

// A block takes the pieces from its edge to the next.
KERNEL sum_tallies(const double *__restrict__ sums, INDICES edges, double *__restrict__ totals) {
    double sum = 0;
    for (Index piece = edges[blockIdx.x] + threadIdx.x; piece < edges[blockIdx.x + 1]; piece += THREADS) sum += sums[piece];
    sum = block_sum(sum);
    if (threadIdx.x == 0) totals[blockIdx.x] = sum;
}
