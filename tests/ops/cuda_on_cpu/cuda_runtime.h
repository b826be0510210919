// Just enough of CUDA to run zerofit's kernels on the CPU, one thread after the other.
#pragma once

#include <stddef.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};
static dim3 blockIdx, threadIdx;

// Thread 0 runs last, which is all that a barrier means where only thread 0 goes on after it.
inline void __syncthreads() {}

enum cudaError_t { cudaSuccess, cudaErrorInvalidDevice, cudaErrorInvalidConfiguration };
using cudaStream_t = struct Stream*;

inline cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid configuration argument";
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t) {
  if (grid.x == 0 || block.x > 1024) return cudaErrorInvalidConfiguration;
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
    for (threadIdx.x = block.x; threadIdx.x-- > 0;) kernel(*static_cast<Argument*>(arguments[0]));
  }
  return cudaSuccess;
}
