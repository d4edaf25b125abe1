//! One step of one sequence of an LSTM or a GRU, after the matmul that gives its gates.
//!
//! A forward step replaces the gates' sums with their activations, and a backward step replaces those with the sums'
//! gradients. `[grad, later]` are the hidden state's gradients from the output and from the next step's gates.

use pulp::Simd;

use super::lanes::each_vector;

#[inline(always)]
pub(super) fn advance_lstm(
    simd: impl Simd,
    gates: &mut [f32],
    bias: &[f32],
    cell: &mut [f32],
    state: &mut [f32],
) {
    let hidden = state.len();
    // Gates and cell update are separate loops, so that each loop's constants fit in registers.
    for (gate, sums) in gates.chunks_exact_mut(hidden).enumerate() {
        let (bias, half) = (&bias[gate * hidden..], if gate == 2 { 1.0 } else { 0.5 });
        each_vector!(simd, hidden, |at| {
            let tanh = ((at.load(sums) + at.load(bias)) * half).tanh();
            at.store(sums, tanh.mul_add(half, 1.0 - half));
        });
    }
    let [in_gate, forget, candidate, out_gate] = quarters(gates);
    each_vector!(simd, hidden, |at| {
        let value = at.load(forget).mul_add(at.load(cell), at.load(in_gate) * at.load(candidate));
        at.store(cell, value);
        at.store(state, at.load(out_gate) * value.tanh());
    });
}

#[inline(always)]
pub(super) fn lstm_slopes(
    simd: impl Simd,
    gates: &mut [f32],
    [old_cell, cell]: [&[f32]; 2],
    [grad, later]: [&[f32]; 2],
    d_cell: &mut [f32],
) {
    let hidden = d_cell.len();
    let [in_gate, forget, candidate, out_gate] = quarters(gates);
    each_vector!(simd, hidden, |at| {
        let (i, f) = (at.load(in_gate), at.load(forget));
        let (g, o) = (at.load(candidate), at.load(out_gate));
        let tanh = at.load(cell).tanh();
        let passed = (at.load(grad) + at.load(later)) * o;
        let total = passed.mul_add((tanh * tanh).complement(), at.load(d_cell));
        at.store(d_cell, total * f);
        at.store(in_gate, total * i * g * i.complement());
        at.store(forget, total * f * at.load(old_cell) * f.complement());
        at.store(candidate, total * i * (g * g).complement());
        at.store(out_gate, passed * tanh * o.complement());
    });
}

#[inline(always)]
pub(super) fn advance_gru(simd: impl Simd, gates: &mut [f32], bias: &[f32], state: &mut [f32]) {
    let hidden = state.len();
    let [new, reset, update, recurrent] = quarters(gates);
    for (sums, bias) in [(&mut *reset, &bias[hidden..]), (&mut *update, &bias[2 * hidden..])] {
        each_vector!(simd, hidden, |at| at.store(sums, (at.load(sums) + at.load(bias)).sigmoid()));
    }
    each_vector!(simd, hidden, |at| {
        let of_state = at.load(recurrent) + at.load(&bias[3 * hidden..]);
        let value = at.load(reset).mul_add(of_state, at.load(new) + at.load(bias)).tanh();
        at.store(recurrent, of_state);
        at.store(state, at.load(update).mul_add(at.load(state) - value, value));
    });
}

/// `d_kept` is the gradient of the part of the hidden state that the update gate keeps.
#[inline(always)]
pub(super) fn gru_slopes(
    simd: impl Simd,
    gates: &mut [f32],
    [old_state, state]: [&[f32]; 2],
    [grad, later]: [&[f32]; 2],
    d_kept: &mut [f32],
) {
    let [new, reset, update, recurrent] = quarters(gates);
    each_vector!(simd, d_kept.len(), |at| {
        let (r, z, old) = (at.load(reset), at.load(update), at.load(old_state));
        // The new gate follows from the states. Its error grows as `1 - z` shrinks, but it only counts times that.
        let share = z.complement();
        let n = (at.load(state) - z * old) / share.max(share.splat(1e-12));
        let slope = (n * n).complement().max(n.splat(0.0));
        let total = at.load(grad) + at.load(later) + at.load(d_kept);
        let d_new = total * share * slope;
        at.store(d_kept, total * z);
        at.store(new, d_new);
        at.store(reset, d_new * at.load(recurrent) * r * r.complement());
        at.store(update, total * (old - at.load(state)) * z);
        at.store(recurrent, d_new * r);
    });
}

#[inline(always)]
fn quarters(gates: &mut [f32]) -> [&mut [f32]; 4] {
    let (first, second) = gates.split_at_mut(gates.len() / 2);
    let ((a, b), (c, d)) =
        (first.split_at_mut(first.len() / 2), second.split_at_mut(second.len() / 2));
    [a, b, c, d]
}
