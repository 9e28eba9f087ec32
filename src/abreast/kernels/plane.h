// One vector of channels of one image, laid out with its padding so that no loop over it needs a test.
#include "vectors.h"

struct Plane {
    Vec* pixels;
    Int height, width;

    INLINE Vec* at(Int row, Int column) const { return pixels + row * width + column; }

    void fill(Real value) const {
        for (Int i = 0; i < height * width; i++) pixels[i] = Vec{} + value;
    }

    // Puts an image's pixels `gap` apart. What falls outside the plane is left out.
    void take(const Stored* image, Int rows, Int columns, Int channels, Int top, Int left, Int gap = 1) const {
        const Int end = least(columns, pieces(width - left, gap));
        for (Int row = 0; row < rows && top + row * gap < height; row++)
            for (Int column = 0; column < end; column++) {
                const Stored* pixel = image + (row * columns + column) * channels;
                want_soon(pixel + rows * columns * channels);
                *at(top + row * gap, left + column * gap) = load(pixel);
            }
    }
};
