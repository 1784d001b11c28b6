// The host compiler's own half precision, under CUDA's names.
typedef _Float16 __half;
inline __half __float2half_rn(float value) { return static_cast<__half>(value); }
inline float __half2float(__half value) { return value; }
