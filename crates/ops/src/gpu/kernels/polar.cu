// Turns queries and keys into the complex numbers of the polar position embedding. Each thread has one input element.

struct Polar {
    Divisor features, size, inner, len;
    Index heads, output_features;
};

// Where an input element's results are in the output, and what it is multiplied by.
struct Element {
    enum Kind { QUERY, KEY, VALUE, GATE } kind;
    // The element's real and imaginary part. A value is followed by a zero, and a gate has only the first.
    Index first, second;
    // For a key, its place in `[rows, heads, size]`.
    Index key;
    float cosine, sine;

    // `turns` are the cosine and sine of each step and frequency, and `offsets` likewise of each head and feature.
    INLINE Element(Index row, const Polar &polar, IN turns, IN offsets) {
        Index size = polar.size.value, width = polar.heads * size, column = polar.features.take(row);
        Index head = column, feature = polar.size.take(head), step = polar.len.remainder(polar.inner.quotient(row));
        kind = column < width ? QUERY : column < 2 * width ? KEY : column < 3 * width ? VALUE : GATE;
        first = row * polar.output_features + (kind == GATE ? column + 3 * width : 2 * head * size + feature);
        second = first + size, key = row * width + column - width;
        // Attention will divide by the root of the doubled head size, which the queries' length makes up for.
        float real = 1.41421356f, imaginary = 0;
        if (kind == KEY) real = offsets[2 * (column - width)], imaginary = offsets[2 * (column - width) + 1];
        Index turn = 2 * (step * size + feature);
        cosine = turns[turn] * real - turns[turn + 1] * imaginary, sine = turns[turn] * imaginary + turns[turn + 1] * real;
    }
};

KERNEL expand_polar(IN input, IN turns, IN offsets, OUT output, Polar polar, Index count) {
    for_each(count, [&](Index i) {
        Element element(i, polar, turns, offsets);
        bool is_complex = element.kind <= Element::KEY;
        float magnitude = softplus(input[i]);
        output[element.first] = is_complex ? magnitude * element.cosine : input[i];
        if (element.kind != Element::GATE) output[element.second] = is_complex ? magnitude * element.sine : 0;
    });
}

// The caller sums `of_offsets` over the rows.
KERNEL expand_polar_backward(IN input, IN turns, IN offsets, IN gradient, OUT of_input, OUT of_offsets, Polar polar, Index count) {
    for_each(count, [&](Index i) {
        Element element(i, polar, turns, offsets);
        bool is_complex = element.kind <= Element::KEY;
        float real = gradient[element.first], imaginary = is_complex ? gradient[element.second] : 0;
        of_input[i] = is_complex ? (real * element.cosine + imaginary * element.sine) * sigmoid(input[i]) : real;
        if (element.kind == Element::KEY) of_offsets[element.key] = (imaginary * element.cosine - real * element.sine) * softplus(input[i]);
    });
}
