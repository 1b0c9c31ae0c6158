// The mean of each segment of rows, and its gradient. NVRTC builds this file; it needs no header.
//
// A block takes one segment and 32 packs of columns. Its 4 warps take the segment's rows in turn, each with 4 loads
// in flight, so a typical segment of 14 tokens is read in one round trip to memory. Sums are in fp32, in a fixed
// order and without atomics, so results repeat bit for bit.

constexpr int LANES = 32;  // blockDim.x
constexpr int WARPS = 4;   // blockDim.y
constexpr int LOADS = 4;

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };

#ifdef __CUDACC__  // the tests run the rest of this file on a CPU, with their own pair of these
__device__ inline float widen(Half x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}
__device__ inline void narrow(float x, Half& y) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }
#else
float widen(Half x);
void narrow(float x, Half& y);
#endif

__device__ inline float widen(float x) { return x; }
__device__ inline void narrow(float x, float& y) { y = x; }
__device__ inline float widen(BFloat x) { return __uint_as_float(static_cast<unsigned>(x.bits) << 16); }
__device__ inline void narrow(float x, BFloat& y) {  // to nearest even; sm_75 has no instruction for it
    const unsigned bits = __float_as_uint(x);
    y.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// N values that move as one: 16 bytes, or a single value where the width or the address is odd.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack { T values[N]; };

__device__ inline long long within(long long row, long long rows) { return row < 0 ? 0 : row > rows ? rows : row; }

// grid: (segments, ceil(packs / LANES)). An empty segment's mean is 0.
template <typename T, int N>
__global__ void __launch_bounds__(LANES * WARPS) segment_mean_forward(
    const Pack<T, N>* __restrict__ tokens, const int* __restrict__ offsets, Pack<T, N>* __restrict__ means,
    long long rows, long long segments, long long packs) {
    __shared__ float partial[WARPS][N][LANES];
    const long long segment = blockIdx.x;
    const long long column = static_cast<long long>(blockIdx.y) * LANES + threadIdx.x;
    const long long first = within(offsets[segment], rows), last = within(offsets[segment + 1], rows);

    float sum[N] = {};
    for (long long row = first + threadIdx.y; column < packs && row < last; row += WARPS * LOADS) {
        Pack<T, N> loaded[LOADS] = {};
#pragma unroll
        for (int i = 0; i < LOADS; ++i)
            if (row + i * WARPS < last) loaded[i] = tokens[(row + i * WARPS) * packs + column];
#pragma unroll
        for (int i = 0; i < LOADS; ++i)
#pragma unroll
            for (int j = 0; j < N; ++j) sum[j] += widen(loaded[i].values[j]);
    }
#pragma unroll
    for (int j = 0; j < N; ++j) partial[threadIdx.y][j][threadIdx.x] = sum[j];
    __syncthreads();
    if (threadIdx.y != 0 || column >= packs) return;

    const float count = last > first ? static_cast<float>(last - first) : 1.0f;
    Pack<T, N> mean;
#pragma unroll
    for (int j = 0; j < N; ++j) {
#pragma unroll
        for (int warp = 1; warp < WARPS; ++warp) sum[j] += partial[warp][j][threadIdx.x];
        narrow(sum[j] / count, mean.values[j]);
    }
    means[segment * packs + column] = mean;
}

// grid: (segments + 2, ceil(packs / LANES)). The first and the last block zero the rows outside all segments.
template <typename T, int N>
__global__ void __launch_bounds__(LANES * WARPS) segment_mean_backward(
    const Pack<T, N>* __restrict__ mean_grads, const int* __restrict__ offsets, Pack<T, N>* __restrict__ token_grads,
    long long rows, long long segments, long long packs) {
    const long long segment = static_cast<long long>(blockIdx.x) - 1;
    const long long column = static_cast<long long>(blockIdx.y) * LANES + threadIdx.x;
    const long long first = segment < 0 ? 0 : within(offsets[segment], rows);
    const long long last = segment == segments ? rows : within(offsets[segment + 1], rows);
    if (column >= packs || first + threadIdx.y >= last) return;

    Pack<T, N> share = {};
    if (segment >= 0 && segment < segments) {
        const Pack<T, N> whole = mean_grads[segment * packs + column];
#pragma unroll
        for (int j = 0; j < N; ++j) narrow(widen(whole.values[j]) / static_cast<float>(last - first), share.values[j]);
    }
    for (long long row = first + threadIdx.y; row < last; row += WARPS) token_grads[row * packs + column] = share;
}
