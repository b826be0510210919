// The CPU kernels. The compiler vectorises the loops for the instruction set that the builder names.
#include "blocks.h"
#include "chunks.h"
#include "rules.h"

namespace {

// With arithmetic between its loads, one core does not run far enough ahead to keep the memory busy.
template <class T>
ZF_INLINE void prefetch(const T* values, int count) {
  constexpr uintptr_t AHEAD = 2048, LINE = 64;
  for (uintptr_t at = 0; at < count * sizeof(T); at += LINE) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(values) + AHEAD + at));
  }
}

// In doubles, the squares of finite floats cannot overflow: the sum is finite exactly if all values are.
double sum_chunk(const float* values, int64_t size) {
  constexpr int LANES = 32;
  double lanes[LANES] = {};
  int64_t at = 0;
  for (; at + LANES <= size; at += LANES) {
    prefetch(values + at, LANES);
    for (int lane = 0; lane < LANES; ++lane) lanes[lane] += double(values[at + lane]) * values[at + lane];
  }
  double sum = 0;
  for (; at < size; ++at) sum += double(values[at]) * values[at];
  for (double lane : lanes) sum += lane;
  return sum;
}

template <class Rule, class Copy, class State>
void update_range(Rule rule, float scale, uint32_t seed, int64_t start, int64_t stop, float* __restrict master,
                  const float* __restrict gradient, State* __restrict firsts, State* __restrict seconds,
                  uint16_t* __restrict copies) {
  for (int64_t at = start; at < stop; ++at) {
    float weight = master[at];
    State first = 0, second = 0;
    uint16_t copy = 0;
    if constexpr (Rule::STATES > 0) first = firsts[at];
    if constexpr (Rule::STATES > 1) second = seconds[at];
    if constexpr (HAS_COPY<Copy>) copy = copies[at];
    update_element<Copy>(rule, scale, gradient[at], weight, first, second, copy, seed + uint32_t(at));
    master[at] = weight;
    if constexpr (Rule::STATES > 0) firsts[at] = first;
    if constexpr (Rule::STATES > 1) seconds[at] = second;
    if constexpr (HAS_COPY<Copy>) copies[at] = copy;
  }
}

struct UpdateJob {
  const Segment* segments;
  float scale;
};

template <class Rule, class Copy, class State>
void update_chunk(void* context, const Chunk& chunk, size_t) {
  const UpdateJob& job = *static_cast<UpdateJob*>(context);
  const Segment& segment = job.segments[chunk.entry];
  update_range<Rule, Copy>(rule_of<Rule>(segment), job.scale, segment.seed, chunk.start, chunk.stop, segment.master,
                           segment.gradient, static_cast<State*>(segment.state[0]),
                           static_cast<State*>(segment.state[1]), segment.copy);
}

struct SumJob {
  const Span* spans;
  std::vector<double> sums;
};

template <class Format, class Value>
ZF_INLINE void quantise_block(const Value* __restrict values, PackedBlock* __restrict packed) {
  float wide[BLOCK];
  uint32_t largest = 0;
  for (int i = 0; i < BLOCK; ++i) largest = larger_magnitude(largest, wide[i] = Format::widen(values[i]));
  float scale = Bf16::widen(packed->scale = scale_for(largest));
  if (scale > 0) {
    for (int i = 0; i < BLOCK; ++i) packed->values[i] = quantised(wide[i], scale);
  } else {
    for (int i = 0; i < BLOCK; ++i) packed->values[i] = 0;
  }
}

// The sum of `parts` blocks that lie `stride` blocks apart.
template <class Format, class Value>
ZF_INLINE void dequantise_block(const PackedBlock* __restrict packed, int64_t parts, int64_t stride,
                                Value* __restrict values) {
  float sums[BLOCK] = {};
  for (int64_t part = 0; part < parts; ++part, packed += stride) {
    float scale = Bf16::widen(packed->scale);
    for (int i = 0; i < BLOCK; ++i) sums[i] += packed->values[i] * scale;
  }
  for (int i = 0; i < BLOCK; ++i) values[i] = Format::narrow(sums[i]);
}

template <class Format, class Value>
ZF_INLINE void convert_block(const Conversion& job, int64_t block) {
  Value* values = static_cast<Value*>(job.values) + block * BLOCK;
  if (job.parts) {
    dequantise_block<Format>(job.packed + block, job.parts, job.blocks, values);
  } else {
    quantise_block<Format>(values, job.packed + block);
  }
}

template <class Format, class Value>
void convert_chunk(void* context, const Chunk& chunk, size_t) {
  const Conversion job = *static_cast<Conversion*>(context);
  for (int64_t block = chunk.start / BLOCK; block < chunk.stop / BLOCK; ++block) convert_block<Format, Value>(job, block);
}

// Calls `run(Rule{}, Copy{}, State{})` with the types that the ids stand for.
template <class Run>
void with_types(int32_t rule, bool has_state, int32_t format, int32_t state_format, Run run) {
  auto with_rule = [&](auto copy, auto state) {
    if (rule == RULE_ADAM) run(Adam{}, copy, state);
    if (rule == RULE_SGD && has_state) run(Sgd<1>{}, copy, state);
    if (rule == RULE_SGD && !has_state) run(Sgd<0>{}, copy, float{});
    if (rule == RULE_LION) run(Lion{}, copy, state);
    if (rule == RULE_ADAGRAD) run(Adagrad{}, copy, float{});
  };
  auto with_state = [&](auto copy) {
    state_format == FORMAT_BF16 ? with_rule(copy, uint16_t{}) : with_rule(copy, float{});
  };
  if (format == FORMAT_NONE) with_state(NoCopy{});
  if (format == FORMAT_BF16) with_state(Bf16{});
  if (format == FORMAT_FP16) with_state(Fp16{});
}

template <class Function>
void with_format(int32_t format, Function function) {
  if (format == FORMAT_NONE) function(Fp32{}, float{});
  if (format == FORMAT_BF16) function(Bf16{}, uint16_t{});
  if (format == FORMAT_FP16) function(Fp16{}, uint16_t{});
}

}  // namespace

ZF_EXPORT double zf_sum_squares(const Span* spans, int64_t count, int32_t threads) {
  std::vector<Chunk> chunks = chunks_of(spans, count);
  SumJob job{spans, std::vector<double>(chunks.size())};
  ChunkTask task = [](void* context, const Chunk& chunk, size_t index) {
    SumJob& job = *static_cast<SumJob*>(context);
    job.sums[index] = sum_chunk(job.spans[chunk.entry].data + chunk.start, chunk.stop - chunk.start);
  };
  run_chunks(chunks, threads, task, &job);
  double total = 0;
  for (double sum : job.sums) total += sum;
  return total;
}

// All segments of one call have the same rule, the same number of states and the same formats.
ZF_EXPORT void zf_update(int32_t rule, int32_t format, int32_t state_format, const Segment* segments, int64_t count,
                         float scale, int32_t threads) {
  UpdateJob job{segments, scale};
  with_types(rule, segments[0].state[0] != nullptr, format, state_format, [&](auto rule, auto copy, auto state) {
    ChunkTask task = update_chunk<decltype(rule), decltype(copy), decltype(state)>;
    run_chunks(chunks_of(segments, count), threads, task, &job);
  });
}

ZF_EXPORT void zf_convert(int32_t format, const Conversion* conversion, int32_t threads) {
  Conversion job = *conversion;
  Span all{nullptr, job.blocks * BLOCK};
  with_format(format, [&](auto format, auto value) {
    run_chunks(chunks_of(&all, 1), threads, convert_chunk<decltype(format), decltype(value)>, &job);
  });
}
