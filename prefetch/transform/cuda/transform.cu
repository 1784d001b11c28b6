// Carries out the plans of one slice: resample, pad, crop, mirror, reorder, normalise, convert.
// A second kernel erases and mixes a finished batch.
//
// The host has worked out all geometry and filter weights, and the arithmetic is the CPU back
// end's, so the two agree to the bit. OUTPUT (write.Output) and CHANNELS_LAST are defined first.
#if OUTPUT == 2
#include <cuda_fp16.h>
#endif

typedef unsigned char byte;

// Sample is laid out as SAMPLE in pack.py.
struct Taps {
  const int* spans;      // for each resized pixel: its first source pixel, and how many
  const short* weights;  // in 1/16384ths
  long long stride;      // between the weights of one resized pixel and the next
};

struct Sample {
  void* target;        // null if the record failed
  const byte* source;  // planes of bytes or floats, from the first pixel that is needed
  long long plane_stride, row_stride;  // in elements
  Taps down, across;   // null spans: no resampling
  int channels, height, width;
  int top, left;       // where the output lies in the kept part of the resized box
  int kept_height, kept_width;
  int mean_top, mean_left;
  int flip, reverse, floats, rows_first;
  int unused;
};

__device__ inline int weighed(int pixel, int weight) {
  return ((pixel - 128) * weight + 64) >> 7;
}

__device__ inline int rounded(int sum) {
  const int level = ((sum + 64) >> 7) + 128;
  return level < 0 ? 0 : level > 255 ? 255 : level;
}

// The inner pass is rounded to a byte before the outer one, as on the CPU.
__device__ inline int two_passes(const byte* plane, const Taps& inner, int i, long long inner_step,
                                 const Taps& outer, int o, long long outer_step) {
  const short* inner_weights = inner.weights + i * inner.stride;
  const short* outer_weights = outer.weights + o * outer.stride;
  const int inner_count = inner.spans[2 * i + 1], outer_count = outer.spans[2 * o + 1];
  const byte* line = plane + inner.spans[2 * i] * inner_step + outer.spans[2 * o] * outer_step;
  int total = 0;
  for (int a = 0; a < outer_count; ++a, line += outer_step) {
    int sum = 0;
    for (int b = 0; b < inner_count; ++b) sum += weighed(line[b * inner_step], inner_weights[b]);
    total += weighed(rounded(sum), outer_weights[a]);
  }
  return rounded(total);
}

__device__ inline float pixel(const Sample& s, int channel, int y, int x) {
  const long long plane = channel * s.plane_stride;
  if (s.down.spans) {
    return s.rows_first ? two_passes(s.source + plane, s.across, x, 1, s.down, y, s.row_stride)
                        : two_passes(s.source + plane, s.down, y, s.row_stride, s.across, x, 1);
  }
  const long long at = plane + y * s.row_stride + x;
  return s.floats ? reinterpret_cast<const float*>(s.source)[at] : s.source[at];
}

__device__ inline void put(void* target, long long at, float value) {
#if OUTPUT == 0
  static_cast<byte*>(target)[at] = static_cast<byte>(value);
#elif OUTPUT == 1
  static_cast<float*>(target)[at] = value;
#elif OUTPUT == 2
  static_cast<__half*>(target)[at] = __float2half_rn(value);
#else
  const unsigned bits = __float_as_uint(value);
  const unsigned nearest = value != value ? 0x7FC00000u : bits + 0x7FFFu + (bits >> 16 & 1u);
  static_cast<unsigned short*>(target)[at] = static_cast<unsigned short>(nearest >> 16);
#endif
}

// `constants` holds means, then factors, then the mean image's padding: `lanes` of each, which is
// 1 if all channels share them. The mean image, if its height is not 0, follows those.
extern "C" __global__ void transform(const Sample* __restrict__ samples,
                                     const float* __restrict__ constants, int count, int lanes,
                                     int mean_height, int mean_width) {
  if (blockIdx.x >= static_cast<unsigned>(count)) return;
  const Sample s = samples[blockIdx.x];
  if (!s.target) return;
  const int pixels = s.height * s.width;
  const int step = gridDim.y * blockDim.x;
  for (int p = blockIdx.y * blockDim.x + threadIdx.x; p < pixels; p += step) {
    const int written_row = p / s.width, written_column = p - written_row * s.width;
    const int row = s.flip & 2 ? s.height - 1 - written_row : written_row;
    const int column = s.flip & 1 ? s.width - 1 - written_column : written_column;
    const int y = s.top + row, x = s.left + column;
    const int mean_y = s.mean_top + row, mean_x = s.mean_left + column;
    const bool inside = y >= 0 && y < s.kept_height && x >= 0 && x < s.kept_width;
    const bool in_mean = mean_y >= 0 && mean_y < mean_height && mean_x >= 0 && mean_x < mean_width;
    for (int c = 0; c < s.channels; ++c) {
      const int stored = s.reverse ? s.channels - 1 - c : c, lane = lanes > 1 ? c : 0;
      float mean = constants[lane];
      if (mean_height) {
        const long long at = (static_cast<long long>(stored) * mean_height + mean_y) * mean_width;
        mean = constants[in_mean ? 3 * lanes + at + mean_x : 2 * lanes + stored];
      }
      const float value = ((inside ? pixel(s, stored, y, x) : 0.0f) - mean) * constants[lanes + lane];
      put(s.target, CHANNELS_LAST ? static_cast<long long>(p) * s.channels + c
                                  : static_cast<long long>(c) * pixels + p, value);
    }
  }
}

// Finish is laid out as FINISH in backend.py. Boxes are top, left, bottom and right.
struct Finish {
  unsigned long long noise;
  int erased[4];
  float values[4];
  int swapped[4];
  float weight;
};

__device__ inline float get(const void* source, long long at) {
#if OUTPUT == 0
  return static_cast<const byte*>(source)[at];
#elif OUTPUT == 1
  return static_cast<const float*>(source)[at];
#elif OUTPUT == 2
  return __half2float(static_cast<const __half*>(source)[at]);
#else
  return __uint_as_float(static_cast<unsigned>(static_cast<const unsigned short*>(source)[at]) << 16);
#endif
}

__device__ inline void put_rounded(void* target, long long at, float value) {
  put(target, at, OUTPUT ? value : (value < 0.0f ? 0.0f : value > 255.0f ? 255.0f : value) + 0.5f);
}

__device__ inline bool within(const int* box, int y, int x) {
  return y >= box[0] && x >= box[1] && y < box[2] && x < box[3];
}

// The same hash and sum as cpu/finish.py.
__device__ inline float erasure(const Finish& f, int channel, long long number) {
  if (!f.noise) return f.values[channel < 3 ? channel : 3];
  unsigned long long bits = f.noise + (number + 1) * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  bits ^= bits >> 31;
  const int total = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
  return static_cast<float>(total - 131070) * 2.6429e-5f;
}

// Each thread has a pixel of one sample and of its partner, so nothing is read after another wrote.
extern "C" __global__ void finish(const Finish* __restrict__ rows, void* blob, int count,
                                  int channels, int height, int width) {
  const int first = blockIdx.x, second = count - 1 - first;
  if (first > second) return;
  const Finish &ours = rows[first], &theirs = rows[second];
  const int pixels = height * width, step = gridDim.y * blockDim.x;
  const long long size = static_cast<long long>(channels) * pixels;
  for (int p = blockIdx.y * blockDim.x + threadIdx.x; p < pixels; p += step) {
    const int y = p / width, x = p - y * width;
    const float own = within(ours.swapped, y, x) ? 0.0f : ours.weight, other = 1.0f - own;
    for (int c = 0; c < channels; ++c) {
      const long long number = static_cast<long long>(c) * pixels + p;
      const long long at = CHANNELS_LAST ? static_cast<long long>(p) * channels + c : number;
      const long long a = first * size + at, b = second * size + at;
      if (within(ours.erased, y, x)) put_rounded(blob, a, erasure(ours, c, number));
      if (within(theirs.erased, y, x)) put_rounded(blob, b, erasure(theirs, c, number));
      if (own == 1.0f || first == second) continue;
      const float one = get(blob, a), two = get(blob, b);
      const bool swaps = ours.weight == 1.0f;
      put_rounded(blob, a, swaps ? two : one * own + two * other);
      put_rounded(blob, b, swaps ? one : two * own + one * other);
    }
  }
}
