// Convolutions in int8. A linear layer is a 1x1 convolution.
//
// A 3x3 convolution may go by Winograd's algorithm, in which a patch of 2x2 outputs takes 16 multiplications
// rather than 36. The patch's 4x4 inputs are transformed in fp32, and then quantized as if they were pixels.
#include "int8.h"

constexpr Int WEIGHT_BYTES_IN_CACHE = 160 * 1024, LINE = CACHE_LINE / sizeof(float);
constexpr Int PATCH = 2, SIDE = PATCH + 2, POINTS = SIDE * SIDE;

struct Layer {
    const float *means, *factors;
    const Weights* weights;
    const float *units, *bias;
    Int batch, height, width, channels, out_height, out_width, out_channels;
    Int kernel, stride, padding, dilation, is_winograd, max_norm;

    Int groups() const { return ceil_div(channels, GROUP); }

    // The index of an input pixel, or -1 for one in the padding.
    Int pixel(Int image, Int y, Int x) const {
        return 0 <= y && y < height && 0 <= x && x < width ? (image * height + y) * width + x : -1;
    }
};

// Counts through the output pixels, or through the patches.
struct Position {
    Int height, width, image, y, x;

    Position(Int index, Int height, Int width)
        : height(height), width(width), image(index / width / height), y(index / width % height), x(index % width) {}

    void advance() {
        if (++x == width) x = 0, y++;
        if (y == height) y = 0, image++;
    }
};

// Quantizes LANES pixels from `first` on. Those past the last are the padding.
INLINE void quantize_pixels(const Layer& layer, const float* x, const float* zeros, Int first, Inputs* to) {
    const Int count = layer.batch * layer.height * layer.width, groups = layer.groups();
    const float* pixels[LANES];
    for (Int i = 0; i < LANES; i++) pixels[i] = first + i < count ? x + (first + i) * layer.channels : zeros;
    const float* next = x + (first + LANES) * layer.channels;
    for (Int group = 0; group < groups; group++) {
        for (Int i = 0; i < LANES * GROUP; i += LINE, next += LINE) prefetch(next);
        Int halves = min(2, layer.channels / HALF - 2 * group);
        quantize(pixels, group * GROUP, layer.means, layer.factors, halves, layer.max_norm, to + group, groups);
    }
}

// Transforms the inputs of a patch into `points`, and quantizes those.
INLINE void quantize_patch(
    const Layer& layer, const float* x, const float* zeros, Position patch, float* points, Inputs* to) {
    const Int channels = layer.channels, groups = layer.groups();
    const float *pixels[POINTS], *transformed[POINTS];
    for (Int i = 0; i < POINTS; i++) {
        Int top = PATCH * patch.y - layer.padding, left = PATCH * patch.x - layer.padding;
        Int pixel = layer.pixel(patch.image, top + i / SIDE, left + i % SIDE);
        pixels[i] = pixel < 0 ? zeros : x + pixel * channels;
        transformed[i] = points + i * channels;
    }
    auto transform = [](Vec& a, Vec& b, Vec& c, Vec& d) {
        Vec sum = b + c;
        a = a - c, d = b - d, c = c - b, b = sum;
    };
    for (Int channel = 0; channel < channels; channel += LANES) {
        Vec v[SIDE][SIDE];
        UNROLLED for (Int i = 0; i < SIDE; i++) {
            UNROLLED for (Int j = 0; j < SIDE; j++) v[i][j] = load(pixels[i * SIDE + j] + channel);
            transform(v[i][0], v[i][1], v[i][2], v[i][3]);
        }
        UNROLLED for (Int j = 0; j < SIDE; j++) transform(v[0][j], v[1][j], v[2][j], v[3][j]);
        v[1][1] -= 4 * load(layer.means + channel);  // at the other points the means cancel
        UNROLLED for (Int i = 0; i < POINTS; i++) store(points + i * channels + channel, v[i / SIDE][i % SIDE]);
    }
    for (Int first = 0; first < POINTS; first += LANES)
        for (Int group = 0; group < groups; group++) {
            Int halves = min(2, channels / HALF - 2 * group);
            Inputs* own = to + first * groups + group;
            quantize(transformed + first, group * GROUP, zeros, layer.factors, halves, layer.max_norm, own, groups);
        }
}

INLINE void find_windows(const Layer& layer, const Inputs* quantized, Position output, Int rows, Window* windows) {
    const Int padding = layer.batch * layer.height * layer.width, groups = layer.groups();
    for (Int row = 0; row < rows; row++, output.advance()) {
        Int top = output.y * layer.stride - layer.padding, left = output.x * layer.stride - layer.padding;
        for (Int i = 0; i < layer.kernel; i++)
            for (Int j = 0; j < layer.kernel; j++) {
                Int pixel = layer.pixel(output.image, top + i * layer.dilation, left + j * layer.dilation);
                windows[i * layer.kernel + j][row] = quantized + (pixel < 0 ? padding : pixel) * groups;
            }
    }
}

// Turns the totals of a panel into outputs. They round as they would with a separate addition and ReLU.
struct Writer {
    const float* residual;  // or null
    float* y;
    Int stride;
    Vec least, units[COLUMNS], bias[COLUMNS];

    Writer(const Layer& layer, Int channel, const float* residual, float* y, bool has_relu)
        : residual(residual ? residual + channel : nullptr), y(y + channel), stride(layer.out_channels),
          least(Vec{} + (has_relu ? 0 : -__builtin_inff())),
          units{load(layer.units + channel), load(layer.units + channel + LANES)},
          bias{load(layer.bias + channel), load(layer.bias + channel + LANES)} {}

    INLINE void write(Int pixel, Int column, Vec total) const {
        Int at = pixel * stride + column * LANES;
        Vec value = total * units[column] + bias[column];
        if (residual) value += load(residual + at);
        store(y + at, least > value ? least : value);
        if (column == 0) {
            prefetch(y + at + 2 * PANEL);
            if (residual) prefetch(residual + at + 2 * PANEL);
        }
    }
};

// Transforms a patch's totals, which are ROWS apart, back into its outputs.
INLINE void write_patch(const Layer& layer, const Writer& writer, Position patch, const Sums* totals) {
    const Int top = PATCH * patch.y, left = PATCH * patch.x;
    const Int corner = (patch.image * layer.out_height + top) * layer.out_width + left;
    UNROLLED for (Int column = 0; column < COLUMNS; column++) {
        Vec v[PATCH][SIDE];
        UNROLLED for (Int j = 0; j < SIDE; j++) {
            auto at = [&](Int i) { return totals[(i * SIDE + j) * ROWS][column]; };
            v[0][j] = at(0) + at(1) + at(2), v[1][j] = at(1) - at(2) - at(3);
        }
        UNROLLED for (Int i = 0; i < PATCH; i++) {
            if (top + i == layer.out_height) break;
            Int pixel = corner + i * layer.out_width;
            writer.write(pixel, column, v[i][0] + v[i][1] + v[i][2]);
            if (left + 1 < layer.out_width) writer.write(pixel + 1, column, v[i][1] - v[i][2] - v[i][3]);
        }
    }
}

// A row of a tile is a patch if IS_WINOGRAD, and otherwise an output pixel.
template <bool IS_WINOGRAD>
static Status convolve_by(const Layer layer, const float* x, const float* residual, float* y, bool has_relu) {
    constexpr Int SIZE = IS_WINOGRAD ? PATCH : 1;
    const Int height = ceil_div(layer.out_height, SIZE), width = ceil_div(layer.out_width, SIZE);
    const Int count = layer.batch * height * width, taps = IS_WINOGRAD ? POINTS : layer.kernel * layer.kernel;
    const Int pixels = IS_WINOGRAD ? count * POINTS : layer.batch * layer.height * layer.width;
    const Int groups = layer.groups(), panels = layer.out_channels / PANEL, threads = omp_get_max_threads();
    const Scratch inputs(ceil_div((pixels + LANES) * groups * sizeof(Inputs), sizeof(Vec)));
    const Scratch padding(layer.channels / LANES), points(POINTS * layer.channels / LANES, threads);
    const Scratch all_windows(ceil_div(taps * sizeof(Window), sizeof(Vec)), threads);
    if (!inputs.data || !padding.data || !points.data || !all_windows.data) return OUT_OF_MEMORY;
    const float* zeros = (float*)__builtin_memset(padding.data, 0, layer.channels * sizeof(float));
    Inputs* quantized = (Inputs*)inputs.data;
    // All rows pass one block of panels, whose weights stay in the cache, before the next.
    const Int block = ceil_div(panels, ceil_div(panels * taps * groups * sizeof(Weights), WEIGHT_BYTES_IN_CACHE));
    const Int step = min(2 * CACHE_LINE, ceil_div(sizeof(Weights), ceil_div(count, ROWS)));

#pragma omp parallel
    {
        if constexpr (IS_WINOGRAD) {
#pragma omp for
            for (Int patch = 0; patch < count; patch++) {
                Inputs* to = quantized + patch * POINTS * groups;
                quantize_patch(layer, x, zeros, {patch, height, width}, (float*)points.for_this_thread(), to);
            }
        } else {
#pragma omp for
            for (Int first = 0; first <= pixels; first += LANES)
                quantize_pixels(layer, x, zeros, first, quantized + first * groups);
        }

        Window* windows = (Window*)all_windows.for_this_thread();
#pragma omp for collapse(2)
        for (Int first_panel = 0; first_panel < panels; first_panel += block)
            for (Int first = 0; first < count; first += ROWS) {
                const Int rows = min(ROWS, count - first);
                const Position start(first, height, width);
                if constexpr (IS_WINOGRAD) {
                    for (Int i = 0; i < rows * POINTS; i++)
                        windows[i % POINTS][i / POINTS] = quantized + (first * POINTS + i) * groups;
                } else find_windows(layer, quantized, start, rows, windows);
                const Weights* next_block = layer.weights + (first_panel + block) * taps * groups;
                Ahead ahead{(const char*)next_block + first / ROWS * block * taps * groups * step, step};
                for (Int panel = first_panel; panel < min(panels, first_panel + block); panel++) {
                    const Weights* weights = layer.weights + panel * taps * groups;
                    Sums totals[(IS_WINOGRAD ? POINTS : 1) * ROWS];
                    for (Int row = 0; row < rows;) {  // a single row's sums would each wait for the last one
                        constexpr Int FEW = ROWS / 3;
                        const auto compute = rows == ROWS        ? multiply<ROWS, !IS_WINOGRAD>
                                             : rows - row >= FEW ? multiply<FEW, !IS_WINOGRAD>
                                                                 : multiply<1, !IS_WINOGRAD>;
                        row += compute(windows, row, weights, taps, groups, totals + row, ahead);
                    }
                    ahead.address += taps * groups * step;

                    const Writer writer(layer, panel * PANEL, residual, y, has_relu);
                    Position patch = start;
                    for (Int row = 0; row < rows; row++)
                        if constexpr (IS_WINOGRAD) write_patch(layer, writer, patch, totals + row), patch.advance();
                        else UNROLLED for (Int column = 0; column < COLUMNS; column++)
                            writer.write(first + row, column, totals[row][column]);
                }
            }
    }
    return DONE;
}

extern "C" Int panel_width() { return PANEL; }
extern "C" Int has_vnni() { return HAS_VNNI; }
extern "C" Int has_bf16() { return HAS_BF16; }

// `residual` may be null.
extern "C" Status convolve(const float* x, const float* residual, float* y, Int has_relu, const Layer* layer) {
    return (layer->is_winograd ? convolve_by<true> : convolve_by<false>)(*layer, x, residual, y, has_relu);
}
