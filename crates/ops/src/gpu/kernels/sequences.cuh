// Sequences along the second dimension of `[outer, len, inner, ..]`. Turn t is time step t in the forward direction, and
// time step `len - 1 - t` in the reverse direction.

struct Sequences {
    Divisor count, inner, len;
    Index directions;

    // The row that a direction reads in a given turn.
    INLINE Index row(Index direction, Index turn, Index sequence) const {
        Index within = inner.take(sequence), step = direction ? len.value - 1 - turn : turn;
        return (sequence * len.value + step) * inner.value + within;
    }
};

