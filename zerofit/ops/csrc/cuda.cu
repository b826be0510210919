// The CUDA kernels. One launch works through a batch of arrays, which travels as the kernel's argument: a table in
// device memory would need a copy from the host first.
#include <cuda_runtime.h>

#include "blocks.h"
#include "rules.h"

namespace {

constexpr int THREADS = 256;
constexpr int64_t BLOCK_ELEMENTS = 1 << 15;
constexpr int BATCH = 40;
// A thread takes this many elements at a time: 16 bytes of a 16-bit array, and twice 16 of the others.
constexpr int WIDTH = 8;

template <class Entry>
struct Batch {
  Entry entries[BATCH];
  int32_t first_block[BATCH + 1];  // the one after the last entry's is the size of the grid
  float scale;
  double* sums;
};
static_assert(sizeof(Batch<Segment>) <= 4096, "the limit for a kernel's arguments");

int64_t blocks_for(int64_t size) { return (size + BLOCK_ELEMENTS - 1) / BLOCK_ELEMENTS; }

template <class Entry>
struct Share {
  Entry entry;
  int64_t start, stop;
};

template <class Entry>
__device__ __forceinline__ Share<Entry> share_of_block(const Batch<Entry>& batch) {
  int index = 0;
  while (batch.first_block[index + 1] <= int32_t(blockIdx.x)) ++index;
  Entry entry = batch.entries[index];
  int64_t start = (int64_t(blockIdx.x) - batch.first_block[index]) * BLOCK_ELEMENTS;
  return {entry, start, start + BLOCK_ELEMENTS < entry.size ? start + BLOCK_ELEMENTS : entry.size};
}

template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? sizeof(T) : 16) Pack {
  T at[N];
};

template <int N, class T>
__device__ __forceinline__ Pack<T, N> load(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, class T>
__device__ __forceinline__ void store(T* to, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// Where a block's wide accesses end. Arrays that are not all 16-byte aligned get none.
template <class... Pointers>
__device__ __forceinline__ int64_t end_of_packs(int64_t start, int64_t stop, Pointers... arrays) {
  bool aligned = ((reinterpret_cast<uintptr_t>(arrays) | ...) & 15) == 0;
  return aligned ? start + (stop - start) / WIDTH * WIDTH : start;
}

template <int N, class Rule, class Copy>
__device__ __forceinline__ void update_range(const Segment& segment, float scale, int64_t start, int64_t stop) {
  const Rule rule = rule_of<Rule>(segment);
  for (int64_t at = start + int64_t(threadIdx.x) * N; at < stop; at += THREADS * N) {
    Pack<float, N> weights = load<N>(segment.master + at), gradients = load<N>(segment.gradient + at);
    Pack<float, N> firsts{}, seconds{};
    Pack<uint16_t, N> copies{};
    if constexpr (Rule::STATES > 0) firsts = load<N>(segment.state[0] + at);
    if constexpr (Rule::STATES > 1) seconds = load<N>(segment.state[1] + at);
    if constexpr (HAS_COPY<Copy>) copies = load<N>(segment.copy + at);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      update_element<Copy>(rule, scale, gradients.at[i], weights.at[i], firsts.at[i], seconds.at[i], copies.at[i]);
    }
    store(segment.master + at, weights);
    if constexpr (Rule::STATES > 0) store(segment.state[0] + at, firsts);
    if constexpr (Rule::STATES > 1) store(segment.state[1] + at, seconds);
    if constexpr (HAS_COPY<Copy>) store(segment.copy + at, copies);
  }
}

template <class Rule, class Copy>
__global__ void __launch_bounds__(THREADS) update_kernel(const Batch<Segment> batch) {
  const auto [segment, start, stop] = share_of_block(batch);
  int64_t rest =
      end_of_packs(start, stop, segment.master, segment.gradient, segment.state[0], segment.state[1], segment.copy);
  update_range<WIDTH, Rule, Copy>(segment, batch.scale, start, rest);
  update_range<1, Rule, Copy>(segment, batch.scale, rest, stop);
}

template <int N>
__device__ __forceinline__ double sum_range(const float* values, int64_t start, int64_t stop) {
  double sum = 0;
  for (int64_t at = start + int64_t(threadIdx.x) * N; at < stop; at += THREADS * N) {
    Pack<float, N> pack = load<N>(values + at);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += double(pack.at[i]) * pack.at[i];
  }
  return sum;
}

// One sum for each block and no atomics, so that the result does not depend on timing.
__global__ void __launch_bounds__(THREADS) sum_squares_kernel(const Batch<Span> batch) {
  __shared__ double sums[THREADS];
  const auto [span, start, stop] = share_of_block(batch);
  int64_t rest = end_of_packs(start, stop, span.data);
  sums[threadIdx.x] = sum_range<WIDTH>(span.data, start, rest) + sum_range<1>(span.data, rest, stop);
  __syncthreads();
  if (threadIdx.x != 0) return;
  double total = 0;
  for (double sum : sums) total += sum;
  batch.sums[blockIdx.x] = total;
}

// A thread takes one block of 32 values, so it needs no other thread's maximum.
template <class Format, class Value>
__global__ void __launch_bounds__(THREADS) convert_kernel(const Conversion job) {
  int64_t block = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  if (block < job.blocks) convert_block<Format, Value>(job, block);
}

// Gives null, or the text of the first error.
template <class Entry>
const char* launch(void (*kernel)(Batch<Entry>), const Entry* table, int64_t count, float scale, double* sums,
                   int32_t device, void* stream) {
  // This library has a CUDA runtime of its own, which must be told torch's device.
  cudaError_t error = cudaSetDevice(device);
  for (int64_t next = 0; next < count && error == cudaSuccess;) {
    Batch<Entry> batch{{}, {}, scale, sums};
    int32_t blocks = 0;
    for (int index = 0; index < BATCH && next < count; ++index, ++next) {
      batch.entries[index] = table[next];
      batch.first_block[index + 1] = blocks += blocks_for(table[next].size);
    }
    void* arguments[] = {&batch};
    if (blocks) error = cudaLaunchKernel(kernel, dim3(blocks), dim3(THREADS), arguments, 0, cudaStream_t(stream));
    if (sums) sums += blocks;
  }
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace

ZF_EXPORT int64_t zf_count_sums(const Span* spans, int64_t count) {
  int64_t blocks = 0;
  for (int64_t index = 0; index < count; ++index) blocks += blocks_for(spans[index].size);
  return blocks;
}

// Writes zf_count_sums() partial sums.
ZF_EXPORT const char* zf_sum_squares(const Span* spans, int64_t count, double* sums, int32_t device, void* stream) {
  return launch(sum_squares_kernel, spans, count, 0, sums, device, stream);
}

// All segments of one call have the same rule, the same number of states and the same format.
ZF_EXPORT const char* zf_update(int32_t rule, int32_t format, const Segment* segments, int64_t count, float scale,
                                int32_t device, void* stream) {
  const char* error = "unknown rule or format";
  with_types(rule, segments[0].state[0] != nullptr, format, [&](auto rule, auto copy) {
    error = launch(update_kernel<decltype(rule), decltype(copy)>, segments, count, scale, nullptr, device, stream);
  });
  return error;
}

ZF_EXPORT const char* zf_convert(int32_t format, const Conversion* conversion, int32_t device, void* stream) {
  Conversion job = *conversion;
  void* arguments[] = {&job};
  cudaError_t error = cudaSetDevice(device);
  with_format(format, [&](auto format, auto value) {
    void (*kernel)(Conversion) = convert_kernel<decltype(format), decltype(value)>;
    dim3 grid((job.blocks + THREADS - 1) / THREADS);
    if (error == cudaSuccess && job.blocks) {
      error = cudaLaunchKernel(kernel, grid, dim3(THREADS), arguments, 0, cudaStream_t(stream));
    }
  });
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
