// Max pooling over windows of side SIDE. `winners` says which pixel of each window was the largest.
#include "vectors.h"

constexpr int STRIDE = 2;

constexpr Int inside(Int place, Int size) { return most(0, least(place, size - 1)); }

extern "C" Status pool(const Stored* x, Stored* y, Stored* winners, Int count, Int channels, Int height, Int width,
                       Int y_height, Int y_width, Int padding) {
#pragma omp parallel for
    for (Int pixel = 0; pixel < count * y_height * y_width; pixel++) {
        const Int image = pixel / y_width / y_height;
        const Int top = pixel / y_width % y_height * STRIDE - padding, left = pixel % y_width * STRIDE - padding;
        const Stored* taps[SIDE * SIDE];
        Real numbers[SIDE * SIDE];
        UNROLLED for (int tap = 0; tap < SIDE * SIDE; tap++) {  // in the padding, a pixel just comes twice
            const Int row = inside(top + tap / SIDE, height), column = inside(left + tap % SIDE, width);
            taps[tap] = x + ((image * height + row) * width + column) * channels;
            numbers[tap] = (row - top) * SIDE + column - left;
        }
        for (Int vector = 0; vector < pieces(channels, LANES); vector++) {
            const Int channel = channel_of(vector, channels);
            Vec best = load(taps[0] + channel), winner = Vec{} + numbers[0];
            UNROLLED for (int tap = 1; tap < SIDE * SIDE; tap++) {
                Vec value = load(taps[tap] + channel);
                value = best == best ? value : best;  // a NaN wins, and stays
                winner = value <= best ? winner : Vec{} + numbers[tap];
                best = value <= best ? best : value;
            }
            store(y + pixel * channels + channel, best);
            store(winners + pixel * channels + channel, winner);
        }
    }
    return DONE;
}

// Each pixel gathers from the windows that it lies in.
extern "C" Status unpool(Stored* x_gradient, const Stored* y_gradient, const Stored* winners, Int count,
                         Int channels, Int height, Int width, Int y_height, Int y_width, Int padding) {
#pragma omp parallel for collapse(2)
    for (Int image = 0; image < count; image++)
        for (Int row = 0; row < height; row++)
            for (Int column = 0; column < width; column++) {
                Int places[SIDE * SIDE];
                int numbers[SIDE * SIDE], windows = 0;
                for (int r = (row + padding) % STRIDE; r < SIDE; r += STRIDE)
                    for (int c = (column + padding) % STRIDE; c < SIDE; c += STRIDE) {
                        const Int down = (row + padding - r) / STRIDE;
                        const Int across = (column + padding - c) / STRIDE;
                        if (down < 0 || down >= y_height || across < 0 || across >= y_width) continue;
                        places[windows] = ((image * y_height + down) * y_width + across) * channels;
                        numbers[windows++] = r * SIDE + c;
                    }
                for (Int vector = 0; vector < pieces(channels, LANES); vector++) {
                    const Int channel = channel_of(vector, channels);
                    Vec sum = {};
                    for (int window = 0; window < windows; window++) {
                        const Int at = places[window] + channel;
                        sum += load(winners + at) == Real(numbers[window]) ? load(y_gradient + at) : Vec{};
                    }
                    store(x_gradient + ((image * height + row) * width + column) * channels + channel, sum);
                }
            }
    return DONE;
}
