// For kernels on channels-last maps. Each thread writes one pack, and gathers what it needs from the other map, so no
// gradient takes an atomic.

// Each file is compiled both ways. Without `GENERAL`, maps have a depth of 1 and pooling windows are plain, and the
// compiler drops the code for all else. See `maps.rs`.
#ifndef GENERAL
#define GENERAL true
#endif

// The sizes of the map that is written, and of the one that is read. Triples are depth, height, width.
struct Maps {
    long long count;
    Divisor packs, written[3];
    long long read[3];

    // Takes the position out of a pixel's index in the map that is written, and leaves its image.
    DEVICE void locate(long long& pixel, int (&position)[3]) const {
        position[2] = written[2].split(pixel);
        position[1] = written[1].split(pixel);
        position[0] = GENERAL ? written[0].split(pixel) : 0;
    }

    DEVICE long long read_depth() const { return GENERAL ? read[0] : 1; }
};

// Positions from `first` up to `end`.
struct Span {
    int first, end;
};

struct Cuboid {
    Span slices, rows, columns;
};

// `along(axis)` gives each span.
template <class Along>
DEVICE Cuboid cuboid(Along along) {
    return {GENERAL ? along(0) : Span{0, 1}, along(1), along(2)};
}

#define ACROSS(position, span) for (int position = (span).first; position < (span).end; position++)

// The pack that this thread writes.
struct Site {
    long long own, channel;
    int position[3];
    long long image_start, slice_pitch, row_pitch, channels;  // Of the map that is read.

    DEVICE Site(const Maps& maps, int width) {
        long long index = thread_index();
        own = index * width;
        channel = maps.packs.split(index) * width;
        maps.locate(index, position);
        channels = maps.packs.value * width;
        row_pitch = maps.read[2] * channels;
        slice_pitch = maps.read[1] * row_pitch;
        image_start = index * maps.read_depth() * slice_pitch + channel;
    }

    // The same image and channels in the map that is read.
    DEVICE long long at(int slice, int row, int column) const {
        return image_start + slice * slice_pitch + row * row_pitch + column * channels;
    }
};

// Adds what `add_slice(slice, totals)` adds for each slice. In a volume each is summed apart, since one long sum would
// round away its later terms.
template <int WIDTH, class AddSlice>
DEVICE void add_slices(Span slices, float (&totals)[WIDTH], AddSlice add_slice) {
    if constexpr (GENERAL) {
        ACROSS(slice, slices) {
            float of_slice[WIDTH] = {};
            add_slice(slice, of_slice);
            UNROLLED(j, WIDTH) totals[j] += of_slice[j];
        }
    } else {
        add_slice(0, totals);
    }
}
