// Just enough of CUDA to run zerofit's kernels on the CPU, one thread after the other.
#define __global__ __attribute__((visibility("default")))
#define __launch_bounds__(threads)
#define __shared__ static

static struct {
  unsigned x;
} blockIdx, threadIdx;

// Thread 0 runs last, which is all that a barrier means where only thread 0 goes on after it.
inline void __syncthreads() {}

// Gives the size of the kernel's argument.
template <class Argument>
int run(void (*kernel)(Argument), unsigned blocks, unsigned threads, const Argument* argument) {
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = threads; threadIdx.x-- > 0;) kernel(*argument);
  }
  return sizeof *argument;
}

#include "cuda.cu"

#define RUNNER(name, Argument)                                                                                \
  ZF_EXPORT int name(void (*kernel)(Argument), unsigned blocks, unsigned threads, const Argument* argument) { \
    return run(kernel, blocks, threads, argument);                                                            \
  }

RUNNER(run_update, Batch<Segment>)
RUNNER(run_sum, Batch<Span>)
RUNNER(run_int8, Conversion)
