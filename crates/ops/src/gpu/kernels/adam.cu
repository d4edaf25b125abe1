// Clipping, Adam and the moving average in one pass.

struct Terms {
    float factor, pull, kept, shares[2], step_size, root_correction, epsilon, average_share;
};

KERNEL adam(OUT weight, OUT first, OUT second, IN gradient, OUT average, Terms terms, Index count) {
    for_each(count, [&](Index i) {
        float slope = gradient[i] * terms.factor + terms.pull * weight[i];
        float mean = first[i] + terms.shares[0] * (slope - first[i]);
        float square = second[i] + terms.shares[1] * (slope * slope - second[i]);
        float moved = terms.kept * weight[i] - terms.step_size * mean / (sqrtf(square) * terms.root_correction + terms.epsilon);
        weight[i] = moved, first[i] = mean, second[i] = square;
        if (average) average[i] += (moved - average[i]) * terms.average_share;
    });
}
