// Convolves each row independently, with the taps of its channel.

// `output[n] = sum over t of tap[t] * input[n + delay - t]`.
KERNEL filter_rows(IN input, IN weights, IN bias, OUT output, Divisor len, Divisor channels, Index samples, Index taps,
                   Index delay, Index is_reversed, Index count) {
    for_each(count, [&](Index i) {
        Index row = i, newest = len.take(row) + delay, channel = channels.remainder(row);
        float sum = bias ? bias[channel] : 0;
        for (Index tap = newest < samples ? 0 : newest - samples + 1; tap < least(taps, newest + 1); tap++)
            sum += weights[channel * taps + (is_reversed ? taps - 1 - tap : tap)] * input[row * samples + newest - tap];
        output[i] = sum;
    });
}

// The gradient of a centred filter's taps. Each warp computes one element of `[rows, taps]`.
KERNEL tap_slopes(IN input, IN gradient, OUT slopes, Divisor taps, Index samples, Index count) {
    if (warp() >= count) return;
    Index row = warp(), tap = taps.take(row);
    float sum = 0;
    by_lanes(0, samples, [&](Index sample) {
        Index read = sample + tap - taps.value / 2;
        sum += read < samples ? gradient[row * samples + sample] * input[row * samples + read] : 0;
    });
    sum = warp_sum(sum);
    if (lane() == 0) slopes[warp()] = sum;
}

// Convolves along the steps of `[outer, len, inner, channels]`. Tap j of step t reads step `t + j - before`.
struct Reach {
    Divisor channels, inner, len;
    Index taps, before;

    // The input that a tap reads for the output at `row` and `channel`.
    INLINE float read(IN input, Index row, Index channel, Index tap) const {
        bool is_inside = len.remainder(inner.quotient(row)) + tap - before < len.value;
        return is_inside ? input[(row + (tap - before) * inner.value) * channels.value + channel] : 0;
    }
};

// `weights` are `[taps, channels]`. Without a bias this is the adjoint, which reverses the taps.
KERNEL filter_steps(IN input, IN weights, IN bias, OUT output, Reach reach, Index count) {
    Index index = blockIdx.x * THREADS + threadIdx.x, row = index;
    if (index >= count) return;
    Index channel = reach.channels.take(row);
    float sum = bias ? bias[channel] : 0;
    for (Index tap = 0; tap < reach.taps; tap++)
        sum += weights[(bias ? tap : reach.taps - 1 - tap) * reach.channels.value + channel] * reach.read(input, row, channel, tap);
    output[index] = sum;
}

// Each thread computes one element of `[bands of rows, taps + 1, channels]`. The extra tap is the bias.
KERNEL step_tap_slopes(IN input, IN gradient, OUT slopes, Reach reach, Divisor terms, Index band_rows, Index rows, Index count) {
    Index index = blockIdx.x * THREADS + threadIdx.x, band = index;
    if (index >= count) return;
    Index channel = reach.channels.take(band), tap = terms.take(band);
    float sum = 0;
    for (Index row = band * band_rows; row < least(rows, (band + 1) * band_rows); row++)
        sum += gradient[row * reach.channels.value + channel] * (tap < reach.taps ? reach.read(input, row, channel, tap) : 1);
    slopes[index] = sum;
}
