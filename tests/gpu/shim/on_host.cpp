// Runs a CUDA kernel's threads one after another. KERNEL names the file with its source.
#include <cstring>

#define __device__
#define __global__

struct Index { unsigned x, y; };
static Index gridDim, blockDim, blockIdx, threadIdx;

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

#include KERNEL

extern "C" int sample_size() { return sizeof(Sample); }

extern "C" void launch(unsigned blocks_x, unsigned blocks_y, unsigned threads, const Sample* samples,
                       const float* constants, int count, int lanes, int height, int width) {
  gridDim = {blocks_x, blocks_y};
  blockDim = {threads, 1};
  for (blockIdx.x = 0; blockIdx.x < blocks_x; ++blockIdx.x)
    for (blockIdx.y = 0; blockIdx.y < blocks_y; ++blockIdx.y)
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
        transform(samples, constants, count, lanes, height, width);
}
