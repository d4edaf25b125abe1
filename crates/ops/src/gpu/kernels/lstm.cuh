// The cells of the LSTM and the GRU. Buffers are `[directions, turns, sequences, ..]`. A GRU has the four gates of
// cpu/recurrent.rs, and its cell state is its hidden state in f32.

// The hidden states and cell states have one extra turn of zeros at the start.
struct Lstm {
    // Reused buffer: first the input projections, then the activated gates, then the gates' gradients.
    Values gates;
    Values states;
    float *cells;
    Sequences shape;
    Divisor hidden;
    Index is_gru;
};

// One hidden unit of one sequence in one turn.
struct Unit {
    const Lstm &lstm;
    Index turn, size, gates, bias, before, after, output, carried;

    INLINE Unit(const Lstm &lstm, Index direction, Index turn, Index sequence, Index unit) : lstm(lstm), turn(turn), size(lstm.hidden.value) {
        Index count = lstm.shape.count.value, len = lstm.shape.len.value;
        gates = ((direction * len + turn) * count + sequence) * 4 * size + unit;
        bias = direction * 4 * size + unit;
        before = ((direction * (len + 1) + turn) * count + sequence) * size + unit;
        after = before + count * size;
        output = (lstm.shape.row(direction, turn, sequence) * lstm.shape.directions + direction) * size + unit;
        carried = (direction * count + sequence) * size + unit;
    }

    INLINE float gate(Index which) const { return lstm.gates.at(gates + which * size); }
    INLINE void set_gate(Index which, float value) const { lstm.gates.set(gates + which * size, value); }
    INLINE float biased_gate(Index which, const float *biases) const { return gate(which) + biases[bias + which * size]; }

    // One forward step, from the four pre-activation gates.
    INLINE void advance(float first, float second, float third, float fourth, float *outputs) const {
        if (turn == 0) lstm.cells[before] = 0, lstm.states.set(before, 0);
        float cell, state;
        if (lstm.is_gru) {
            float reset = sigmoid(second), update = sigmoid(third), fresh = tanhf(first + reset * fourth);
            set_gate(0, fresh), set_gate(1, reset), set_gate(2, update), set_gate(3, fourth);
            cell = state = fresh + update * (lstm.cells[before] - fresh);
        } else {
            float in = sigmoid(first), forget = sigmoid(second), fresh = tanhf(third), out = sigmoid(fourth);
            set_gate(0, in), set_gate(1, forget), set_gate(2, fresh), set_gate(3, out);
            cell = forget * lstm.cells[before] + in * fresh, state = out * tanhf(cell);
        }
        lstm.cells[after] = cell, outputs[output] = state, lstm.states.set(after, state);
    }

    INLINE bool is_last() const { return turn + 1 == lstm.shape.len.value; }

    // One backward step, from the hidden state's gradient. `of_cells` carries the cell's gradient between turns.
    INLINE void go_back(float of_state, float *of_cells) const {
        if (lstm.is_gru) {
            float fresh = gate(0), reset = gate(1), update = gate(2), total = of_state + (is_last() ? 0 : of_cells[carried]);
            float of_fresh = total * (1 - update) * (1 - fresh * fresh);
            set_gate(0, of_fresh), set_gate(1, of_fresh * gate(3) * reset * (1 - reset));
            set_gate(2, total * (lstm.cells[before] - fresh) * update * (1 - update)), set_gate(3, of_fresh * reset);
            of_cells[carried] = total * update;
            return;
        }
        float in = gate(0), forget = gate(1), fresh = gate(2), out = gate(3), squashed = tanhf(lstm.cells[after]);
        float of_cell = of_state * out * (1 - squashed * squashed) + (is_last() ? 0 : of_cells[carried]);
        set_gate(0, of_cell * fresh * in * (1 - in));
        set_gate(1, of_cell * lstm.cells[before] * forget * (1 - forget));
        set_gate(2, of_cell * in * (1 - fresh * fresh));
        set_gate(3, of_state * squashed * out * (1 - out));
        of_cells[carried] = of_cell * forget;
    }
};
