// What lies between the products of an LSTM. Its own buffers are [directions, turns, sequences, ..],
// where the second direction's first turn is the last step.

struct Sequences {
    Divisor count, inner, len;
    Index directions;

    // The row of [outer, len, inner, ..] that a direction takes in one of its turns.
    INLINE Index row(Index direction, Index turn, Index sequence) const {
        Index within = inner.take(sequence), step = direction ? len.value - 1 - turn : turn;
        return (sequence * len.value + step) * inner.value + within;
    }
};

KERNEL gather_turns(IN input, OUT turns, Sequences shape, Divisor features, Index count) {
    for_each(count, [&](Index i) {
        Index direction = i, feature = features.take(direction);
        Index sequence = shape.count.take(direction), turn = shape.len.take(direction);
        turns[i] = input[shape.row(direction, turn, sequence) * features.value + feature];
    });
}

// The adjoint of gather_turns. `count` is that of one direction.
KERNEL scatter_turns(IN turns, OUT output, Sequences shape, Divisor features, Index count) {
    for_each(count, [&](Index i) {
        Index turn = i, feature = features.take(turn), sequence = shape.count.take(turn);
        Index mirrored = ((shape.len.value - 1 - turn) * shape.count.value + sequence) * features.value + feature;
        output[shape.row(0, turn, sequence) * features.value + feature] = turns[i] + (shape.directions > 1 ? turns[count + mirrored] : 0);
    });
}

// One hidden unit of one sequence in one turn. Its state has a turn more, of zeros, at the start.
struct Unit {
    Index gates, bias, before, after, output;

    INLINE Unit(Sequences shape, Divisor hidden, Index turn, Index direction) {
        Index unit = hidden.take(direction), sequence = shape.count.take(direction), size = hidden.value;
        gates = ((direction * shape.len.value + turn) * shape.count.value + sequence) * 4 * size + unit;
        bias = direction * 4 * size + unit;
        before = ((direction * (shape.len.value + 1) + turn) * shape.count.value + sequence) * size + unit;
        after = before + shape.count.value * size;
        output = (shape.row(direction, turn, sequence) * shape.directions + direction) * size + unit;
    }
};

// Leaves the gates activated. A thread takes one unit, since a turn is too small to fill the card.
KERNEL lstm_turn(OUT gates, IN bias, OUT cells, OUT states, OUT output, Sequences shape, Divisor hidden, Index turn, Index count) {
    Index i = blockIdx.x * THREADS + threadIdx.x, size = hidden.value;
    if (i >= count) return;
    Unit at(shape, hidden, turn, i);
    float open[4];
#pragma unroll
    for (Index gate = 0; gate < 4; gate++) {
        float sum = gates[at.gates + gate * size] + bias[at.bias + gate * size];
        gates[at.gates + gate * size] = open[gate] = gate == 2 ? tanhf(sum) : sigmoid(sum);
    }
    if (turn == 0) cells[at.before] = states[at.before] = 0;
    float cell = open[1] * cells[at.before] + open[0] * open[2];
    cells[at.after] = cell;
    output[at.output] = states[at.after] = open[3] * tanhf(cell);
}

// Replaces the gates with their gradients. `of_state` and `of_cell` come from the next turn.
KERNEL lstm_turn_backward(OUT gates, IN cells, IN gradient, IN of_state, OUT of_cell, Sequences shape, Divisor hidden,
                          Index turn, Index count) {
    Index i = blockIdx.x * THREADS + threadIdx.x, size = hidden.value;
    if (i >= count) return;
    Unit at(shape, hidden, turn, i);
    bool is_last = turn + 1 == shape.len.value;
    float *own = gates + at.gates, in = own[0], forget = own[size], fresh = own[2 * size], out = own[3 * size];
    float squashed = tanhf(cells[at.after]), state = gradient[at.output] + (is_last ? 0 : of_state[i]);
    float cell = state * out * (1 - squashed * squashed) + (is_last ? 0 : of_cell[i]);
    own[0] = cell * fresh * in * (1 - in);
    own[size] = cell * cells[at.before] * forget * (1 - forget);
    own[2 * size] = cell * in * (1 - fresh * fresh);
    own[3 * size] = state * squashed * out * (1 - out);
    of_cell[i] = cell * forget;
}
