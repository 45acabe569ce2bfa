struct HalfSides {
    float by_ratio[3][2];
};

// One level: a thread places the three anchors of a pixel.
extern "C" __global__ void place_anchors(float4* anchors, long long height, long long width, long long stride_y,
                                         long long stride_x, HalfSides half_sides) {
    long long pixel = thread_index();
    if (pixel >= height * width) return;
    float x = (float)(pixel % width * stride_x), y = (float)(pixel / width * stride_y);
#pragma unroll
    for (int ratio = 0; ratio < 3; ratio++) {
        float dx = half_sides.by_ratio[ratio][0], dy = half_sides.by_ratio[ratio][1];
        anchors[pixel * 3 + ratio] = make_float4(x - dx, y - dy, x + dx, y + dy);
    }
}
