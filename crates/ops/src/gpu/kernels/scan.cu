// The selective scan and its gradients, each as `output[t] = sum over s of decay(s, t) * dot(query[t], key[s]) * value[s]`.

enum : Index { MAX_DEPTH = 128 };

struct Scan {
    Sequences shape;
    Divisor heads, state_size;
    Index size, features, is_reversed;

    INLINE Index x_of(Index row, Index head) const { return row * features + head * size; }
    INLINE Index b_of(Index row) const { return row * features + heads.value * size; }
    INLINE Index c_of(Index row) const { return b_of(row) + state_size.value; }
};

// Where a row's vector for one head starts. `per_head` is 0 if all heads share the vector.
struct Place {
    Index first, pitch, per_head;
    INLINE Index of(Index row, Index head) const { return first + row * pitch + head * per_head; }
};

// A thread owns one feature of one head's values, and keeps its `depth` state values in registers. The adjoint runs
// against the scan's direction, and leaves out the step sizes. With `skips` this is the scan itself; without, the sum
// leaves out `s = t`, whose rounding errors would swamp the decay's gradient. `output` is `[rows, heads, width]`.
KERNEL decayed_sums(IN queries, Place query, IN keys, Place key, IN values, Place value, IN step_sizes, IN rates, IN skips,
                    OUT output, Scan scan, Divisor width, Index depth, Index is_adjoint, Index count) {
    Index sequence = blockIdx.x * THREADS + threadIdx.x;
    if (sequence >= count) return;
    Index feature = width.take(sequence), head = scan.heads.take(sequence);
    float state[MAX_DEPTH] = {}, last_decay = 1;
    for (Index turn = 0; turn < scan.shape.len.value; turn++) {
        Index row = scan.shape.row(scan.is_reversed != is_adjoint, turn, sequence), slot = row * scan.heads.value + head;
        float x = values[value.of(row, head) + feature], decay = expf(step_sizes[slot] * rates[head]);
        float kept = is_adjoint ? last_decay : decay, written = is_adjoint ? x : x * step_sizes[slot];
        const float *reader = queries + query.of(row, head), *writer = keys + key.of(row, head);
        float sum = skips ? skips[head] * x : 0;
#pragma unroll
        for (Index i = 0; i < MAX_DEPTH; i++) {
            if (i < depth) {
                float earlier = kept * state[i];
                state[i] = earlier + written * writer[i], sum += (skips ? state[i] : earlier) * reader[i];
            }
        }
        output[slot * width.value + feature] = sum, last_decay = decay;
    }
}

// Each warp takes one head of one row. `of_x`, `of_b` and `of_c` come from decayed_sums. `of_logs` becomes the gradient
// of the sum of `step size * rate` up to this row.
KERNEL head_slopes(IN input, IN gradient, IN of_x, IN of_b, IN of_c, IN step_sizes, IN skips, OUT of_input, OUT of_steps,
                   OUT of_logs, OUT of_skips, Scan scan, Index count) {
    if (warp() >= count) return;
    Index slot = warp(), row = slot, head = scan.heads.take(row), states = slot * scan.state_size.value;
    float step = step_sizes[slot], own_score = 0, of_log = 0, of_step = 0, of_skip = 0;
    by_lanes(0, scan.state_size.value, [&](Index i) {
        float b = input[scan.b_of(row) + i], c = input[scan.c_of(row) + i];
        own_score += b * c, of_log += c * of_c[states + i] - step * b * of_b[states + i];
    });
    own_score = warp_sum(own_score);
    by_lanes(0, scan.size, [&](Index i) {
        float x = input[scan.x_of(row, head) + i], slope = gradient[slot * scan.size + i];
        float of_value = of_x[slot * scan.size + i] + own_score * slope;
        of_input[scan.x_of(row, head) + i] = of_value * step + slope * skips[head];
        of_step += of_value * x, of_skip += slope * x;
    });
    of_step = warp_sum(of_step), of_log = warp_sum(of_log), of_skip = warp_sum(of_skip);
    if (lane() == 0) of_steps[slot] = of_step, of_logs[slot] = of_log, of_skips[slot] = of_skip;
}

// Sums the gradients of B and C over the heads, and adds the terms of `s = t`.
KERNEL sum_heads(IN input, IN of_b, IN of_c, IN of_skips, IN step_sizes, OUT of_input, Scan scan, Index count) {
    Index row = blockIdx.x * THREADS + threadIdx.x;
    if (row >= count) return;
    Index i = scan.state_size.take(row), start = row * scan.heads.value;
    float b = 0, c = 0, of_own_score = 0;
    for (Index slot = start; slot < start + scan.heads.value; slot++) {
        Index state = slot * scan.state_size.value + i;
        b += of_b[state] * step_sizes[slot], c += of_c[state], of_own_score += of_skips[slot] * step_sizes[slot];
    }
    of_input[scan.b_of(row) + i] = b + of_own_score * input[scan.c_of(row) + i];
    of_input[scan.c_of(row) + i] = c + of_own_score * input[scan.b_of(row) + i];
}

// Sums `of_logs` over the later steps of each sequence and head, and replaces it with each row's share of the rates' gradient.
KERNEL decay_slopes(IN step_sizes, IN rates, OUT of_steps, OUT of_logs, Scan scan, Index count) {
    Index sequence = blockIdx.x * THREADS + threadIdx.x;
    if (sequence >= count) return;
    Index head = scan.heads.take(sequence);
    double sum = 0;
    for (Index turn = 0; turn < scan.shape.len.value; turn++) {
        Index slot = scan.shape.row(!scan.is_reversed, turn, sequence) * scan.heads.value + head;
        sum += of_logs[slot];
        of_steps[slot] += (float)sum * rates[head], of_logs[slot] = (float)sum * step_sizes[slot];
    }
}
