// What comes before and after the products of a linear layer.

// To the nearest, and ties to even. Rounding could turn a NaN into an infinity.
INLINE Index to_bf16(float value) {
    Index bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Writes two factors in each word.
KERNEL round_factors(IN input, Index *__restrict__ output, Activation activation, Index count, Index pairs) {
    for_each(pairs, [&](Index pair) {
        float first = input[2 * pair], second = input[least(2 * pair + 1, count - 1)];
        output[pair] = to_bf16(activation.of(first)) | to_bf16(activation.of(second)) << 16;
    });
}

KERNEL finish_rows(OUT rows, IN bias, IN residual, Divisor width, Index count) {
    for_each(count, [&](Index i) { rows[i] += (bias ? bias[width.remainder(i)] : 0) + (residual ? residual[i] : 0); });
}
