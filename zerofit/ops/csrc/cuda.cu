// The CUDA kernels, which ops/cuda_kernels.py launches by name. One launch works through a batch of arrays, which
// travels as the kernel's argument: a table in device memory would need a copy from the host first.
#include "blocks.h"
#include "rules.h"

// These constants and Batch are mirrored in ops/cuda_kernels.py.
constexpr int THREADS = 256;
constexpr int64_t BLOCK_ELEMENTS = 1 << 15;
constexpr int BATCH = 40;
// A thread takes this many elements at a time: 16 bytes of a 16-bit array, and twice 16 of the others.
constexpr int WIDTH = 8;

template <class Entry>
struct Batch {
  double* sums;
  float scale;
  int32_t first_block[BATCH + 1];  // the one after the last entry's is the size of the grid
  Entry entries[BATCH];
};
static_assert(sizeof(Batch<Segment>) <= 4096, "the limit for a kernel's arguments");

template <class Entry>
struct Share {
  Entry entry;
  int64_t start, stop;
};

template <class Entry>
ZF_INLINE Share<Entry> share_of_block(const Batch<Entry>& batch) {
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
ZF_INLINE Pack<T, N> load(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, class T>
ZF_INLINE void store(T* to, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// Where a block's wide accesses end. Arrays that are not all 16-byte aligned get none.
template <class... Pointers>
ZF_INLINE int64_t end_of_packs(int64_t start, int64_t stop, Pointers... arrays) {
  bool aligned = ((reinterpret_cast<uintptr_t>(arrays) | ...) & 15) == 0;
  return aligned ? start + (stop - start) / WIDTH * WIDTH : start;
}

template <int N, class Rule, class Copy, class State>
ZF_INLINE void update_range(const Segment& segment, float scale, int64_t start, int64_t stop) {
  const Rule rule = rule_of<Rule>(segment);
  State *first = static_cast<State*>(segment.state[0]), *second = static_cast<State*>(segment.state[1]);
  for (int64_t at = start + int64_t(threadIdx.x) * N; at < stop; at += THREADS * N) {
    Pack<float, N> weights = load<N>(segment.master + at), gradients = load<N>(segment.gradient + at);
    Pack<State, N> firsts{}, seconds{};
    Pack<uint16_t, N> copies{};
    if constexpr (Rule::STATES > 0) firsts = load<N>(first + at);
    if constexpr (Rule::STATES > 1) seconds = load<N>(second + at);
    if constexpr (HAS_COPY<Copy>) copies = load<N>(segment.copy + at);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      update_element<Copy>(rule, scale, gradients.at[i], weights.at[i], firsts.at[i], seconds.at[i], copies.at[i],
                           segment.seed + uint32_t(at + i));
    }
    store(segment.master + at, weights);
    if constexpr (Rule::STATES > 0) store(first + at, firsts);
    if constexpr (Rule::STATES > 1) store(second + at, seconds);
    if constexpr (HAS_COPY<Copy>) store(segment.copy + at, copies);
  }
}

template <class Rule, class Copy, class State>
ZF_INLINE void update(const Batch<Segment>& batch) {
  const auto [segment, start, stop] = share_of_block(batch);
  int64_t rest =
      end_of_packs(start, stop, segment.master, segment.gradient, segment.state[0], segment.state[1], segment.copy);
  update_range<WIDTH, Rule, Copy, State>(segment, batch.scale, start, rest);
  update_range<1, Rule, Copy, State>(segment, batch.scale, rest, stop);
}

template <int N>
ZF_INLINE double sum_range(const float* values, int64_t start, int64_t stop) {
  double sum = 0;
  for (int64_t at = start + int64_t(threadIdx.x) * N; at < stop; at += THREADS * N) {
    Pack<float, N> pack = load<N>(values + at);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += double(pack.at[i]) * pack.at[i];
  }
  return sum;
}

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

// One sum for each block and no atomics, so that the result does not depend on timing.
KERNEL sum_squares(const Batch<Span> batch) {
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

template <class T>
ZF_INLINE Pack<T, WIDTH> load_anywhere(const T* from) {
  if (reinterpret_cast<uintptr_t>(from) % 16 == 0) return load<WIDTH>(from);
  Pack<T, WIDTH> pack;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) pack.at[i] = from[i];
  return pack;
}

template <class T>
ZF_INLINE void store_anywhere(T* to, const Pack<T, WIDTH>& pack) {
  if (reinterpret_cast<uintptr_t>(to) % 16 == 0) return store(to, pack);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) to[i] = pack.at[i];
}

// Four neighbouring threads share a block of int8. A packed block is 34 bytes long, so its values move in pairs.
struct alignas(2) Pair {
  int8_t first, second;
};

template <class Format, class Value>
ZF_INLINE void quantise(const Conversion& job) {
  int64_t at = (int64_t(blockIdx.x) * THREADS + threadIdx.x) * WIDTH, block = at / BLOCK;
  if (block >= job.blocks) return;
  const Value* values = static_cast<const Value*>(job.values);
  // Each of the four reads the whole block, from the cache, so that it needs no other thread's maximum.
  uint32_t largest = 0;
#pragma unroll
  for (int start = 0; start < BLOCK; start += WIDTH) {
    Pack<Value, WIDTH> pack = load_anywhere(values + block * BLOCK + start);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) largest = larger_magnitude(largest, Format::widen(pack.at[i]));
  }
  uint16_t scale_bits = scale_for(largest);
  if (at % BLOCK == 0) job.packed[block].scale = scale_bits;
  float scale = Bf16::widen(scale_bits);
  Pack<Value, WIDTH> mine = load_anywhere(values + at);
  Pair* pairs = reinterpret_cast<Pair*>(job.packed[block].values + at % BLOCK);
#pragma unroll
  for (int i = 0; i < WIDTH; i += 2) {
    float first = Format::widen(mine.at[i]), second = Format::widen(mine.at[i + 1]);
    pairs[i / 2] = scale > 0 ? Pair{quantised(first, scale), quantised(second, scale)} : Pair{};
  }
}

template <class Format, class Value>
ZF_INLINE void dequantise(const Conversion& job) {
  int64_t at = (int64_t(blockIdx.x) * THREADS + threadIdx.x) * WIDTH, block = at / BLOCK;
  if (block >= job.blocks) return;
  float sums[WIDTH] = {};
  for (int64_t part = 0; part < job.parts; ++part) {
    const PackedBlock& packed = job.packed[part * job.blocks + block];
    const Pair* pairs = reinterpret_cast<const Pair*>(packed.values + at % BLOCK);
    float scale = Bf16::widen(packed.scale);
#pragma unroll
    for (int i = 0; i < WIDTH; i += 2) {
      Pair pair = pairs[i / 2];
      sums[i] += pair.first * scale;
      sums[i + 1] += pair.second * scale;
    }
  }
  Pack<Value, WIDTH> values;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) values.at[i] = Format::narrow(sums[i]);
  store_anywhere(static_cast<Value*>(job.values) + at, values);
}

// An update is named by its rule, the number and the format of its states, and the format of the compute weights.
#define UPDATE_KERNELS(name, Rule, State)                                                \
  KERNEL name##_fp32(const Batch<Segment> batch) { update<Rule, NoCopy, State>(batch); } \
  KERNEL name##_bf16(const Batch<Segment> batch) { update<Rule, Bf16, State>(batch); }   \
  KERNEL name##_fp16(const Batch<Segment> batch) { update<Rule, Fp16, State>(batch); }

UPDATE_KERNELS(adam2_fp32, Adam, float)
UPDATE_KERNELS(adam2_bf16, Adam, uint16_t)
UPDATE_KERNELS(sgd0_fp32, Sgd<0>, float)
UPDATE_KERNELS(sgd1_fp32, Sgd<1>, float)
UPDATE_KERNELS(sgd1_bf16, Sgd<1>, uint16_t)
UPDATE_KERNELS(lion1_fp32, Lion, float)
UPDATE_KERNELS(lion1_bf16, Lion, uint16_t)
UPDATE_KERNELS(adagrad1_fp32, Adagrad, float)

#define INT8_KERNELS(name, Format, Value)                                         \
  KERNEL quantise_##name(const Conversion job) { quantise<Format, Value>(job); }  \
  KERNEL dequantise_##name(const Conversion job) { dequantise<Format, Value>(job); }

INT8_KERNELS(fp32, Fp32, float)
INT8_KERNELS(bf16, Bf16, uint16_t)
INT8_KERNELS(fp16, Fp16, uint16_t)
