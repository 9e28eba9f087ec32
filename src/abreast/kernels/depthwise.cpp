// Convolutions of side SIDE in which each channel has a kernel of its own. Those are taps x channels.
#include "plane.h"

constexpr int RUN = 7;  // outputs that are summed at once, to keep the adders busy. It divides the usual widths

template <int STRIDE>
static void slide(const Plane& plane, const Real* kernels, Vec bias, Stored* y, Int height, Int width,
                  Int channels) {
    Vec taps[SIDE][SIDE];
    for (int tap = 0; tap < SIDE * SIDE; tap++) taps[tap / SIDE][tap % SIDE] = load(kernels + tap * channels);
    for (Int row = 0; row < height; row++)
        for (Int column = 0; column < width; column += RUN) {
            Vec sums[RUN];
            UNROLLED for (int i = 0; i < RUN; i++) sums[i] = bias;
            _Pragma("GCC unroll 1") for (int r = 0; r < SIDE; r++) {
                const Vec* line = plane.at(row * STRIDE + r, column * STRIDE);
                UNROLLED for (int c = 0; c < SIDE; c++)
                    UNROLLED for (int i = 0; i < RUN; i++) sums[i] += taps[r][c] * line[i * STRIDE + c];
            }
            UNROLLED for (int i = 0; i < RUN; i++)
                if (column + i < width) store(y + (row * width + column + i) * channels, sums[i]);
        }
}

// With a `gap` in place of the `stride`, and the kernels turned round, this is its own gradient.
extern "C" Status convolve(const Stored* x, const Real* kernels, const Real* bias, Stored* y, Int count,
                           Int channels, Int height, Int width, Int y_height, Int y_width, Int top, Int left,
                           Int stride, Int gap) {
    const Int rows = (y_height - 1) * stride + SIDE, columns = (pieces(y_width, RUN) * RUN - 1) * stride + SIDE;
    const Scratch planes(rows * columns, omp_get_max_threads());
    if (!planes.all) return OUT_OF_MEMORY;
#pragma omp parallel
    {
        const Plane plane{planes.of_this_thread(), rows, columns};
        plane.fill(0);
#pragma omp for collapse(2)
        for (Int image = 0; image < count; image++)
            for (Int vector = 0; vector < pieces(channels, LANES); vector++) {
                const Int channel = channel_of(vector, channels);
                const Stored* from = x + image * height * width * channels + channel;
                Stored* to = y + image * y_height * y_width * channels + channel;
                plane.take(from, height, width, channels, top, left, gap);
                (stride == 1 ? slide<1> : slide<2>)(plane, kernels + channel, bias ? load(bias + channel) : Vec{}, to,
                                                    y_height, y_width, channels);
            }
    }
    return DONE;
}

// Each image's own, for the caller to add up.
extern "C" Status kernel_gradients(const Stored* x, const Stored* y_gradient, Real* gradients, Int count,
                                   Int channels, Int height, Int width, Int y_height, Int y_width, Int top,
                                   Int left, Int stride) {
    const Int rows = (y_height - 1) * stride + SIDE, columns = (y_width - 1) * stride + SIDE;
    const Scratch planes(rows * columns + y_height * y_width, omp_get_max_threads());
    if (!planes.all) return OUT_OF_MEMORY;
#pragma omp parallel
    {
        const Plane plane{planes.of_this_thread(), rows, columns}, upstream{plane.at(rows, 0), y_height, y_width};
        plane.fill(0);
#pragma omp for collapse(2)
        for (Int image = 0; image < count; image++)
            for (Int vector = 0; vector < pieces(channels, LANES); vector++) {
                const Int channel = channel_of(vector, channels);
                plane.take(x + image * height * width * channels + channel, height, width, channels, top, left);
                upstream.take(y_gradient + image * y_height * y_width * channels + channel, y_height, y_width,
                              channels, 0, 0);
                for (int r = 0; r < SIDE; r++) {
                    Vec sums[SIDE] = {};
                    for (Int row = 0; row < y_height; row++)
                        for (Int column = 0; column < y_width; column++) {
                            const Vec *line = plane.at(row * stride + r, column * stride);
                            UNROLLED for (int c = 0; c < SIDE; c++) sums[c] += *upstream.at(row, column) * line[c];
                        }
                    UNROLLED for (int c = 0; c < SIDE; c++)
                        store(gradients + ((image * SIDE + r) * SIDE + c) * channels + channel, sums[c]);
                }
            }
    }
    return DONE;
}
