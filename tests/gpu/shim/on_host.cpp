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

inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof bits);
  return value;
}

#include KERNEL

extern "C" int sample_size() { return sizeof(Sample); }
extern "C" int finish_size() { return sizeof(Finish); }

#define LAUNCHER(kernel, First, Second)                                                       \
  extern "C" void launch_##kernel(unsigned blocks_x, unsigned blocks_y, unsigned threads,     \
                                  First first, Second second, int a, int b, int c, int d) {   \
    gridDim = {blocks_x, blocks_y};                                                           \
    blockDim = {threads, 1};                                                                  \
    for (blockIdx.x = 0; blockIdx.x < blocks_x; ++blockIdx.x)                                 \
      for (blockIdx.y = 0; blockIdx.y < blocks_y; ++blockIdx.y)                               \
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)                           \
          kernel(first, second, a, b, c, d);                                                  \
  }

LAUNCHER(transform, const Sample*, const float*)
LAUNCHER(finish, const Finish*, void*)
