// For kernels on channels-last maps. Each thread writes one pack, and gathers what it needs from the other map, so no
// gradient takes an atomic.

// The sizes of the map that is written, and of the one that is read. Pairs are height, width.
struct Maps {
    long long count;
    Divisor packs, written[2];
    long long read[2];
};

// Positions from `first` up to `end`.
struct Span {
    int first, end;
};

// The pack that this thread writes.
struct Site {
    long long own, channel;
    int position[2];
    long long image_start, row_pitch, channels;  // Of the map that is read.

    DEVICE Site(const Maps& maps, int width) {
        long long index = thread_index();
        own = index * width;
        channel = maps.packs.split(index) * width;
        position[1] = maps.written[1].split(index);
        position[0] = maps.written[0].split(index);
        channels = maps.packs.value * width;
        row_pitch = maps.read[1] * channels;
        image_start = index * maps.read[0] * row_pitch + channel;
    }

    // The same image and channels in the map that is read.
    DEVICE long long at(int row, int column) const { return image_start + row * row_pitch + column * channels; }
};
