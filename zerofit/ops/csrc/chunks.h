// Splits a table of arrays into chunks and runs them on several threads.
// Plain threads, not OpenMP: some compilers lack it, and a second runtime beside torch's can crash.
#pragma once

#include <stdint.h>

#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

// Fixed, so that partial sums, and with them the results, do not depend on the number of threads.
constexpr int64_t CHUNK = 1 << 16;
// Starting a thread costs about as much as working through one chunk.
constexpr int64_t ELEMENTS_PER_THREAD = 4 * CHUNK;

struct Chunk {
  int64_t entry, start, stop;
};

template <class Entry>
std::vector<Chunk> chunks_of(const Entry* table, int64_t entries) {
  std::vector<Chunk> chunks;
  for (int64_t entry = 0; entry < entries; ++entry) {
    int64_t size = table[entry].size;
    for (int64_t start = 0; start < size; start += CHUNK) {
      chunks.push_back({entry, start, start + CHUNK < size ? start + CHUNK : size});
    }
  }
  return chunks;
}

using ChunkTask = void (*)(void* context, const Chunk& chunk, size_t index);

inline void run_chunks(const std::vector<Chunk>& chunks, int32_t threads, ChunkTask task, void* context) {
  std::atomic<size_t> next{0};
  auto work = [&] {
    for (size_t index; (index = next++) < chunks.size();) task(context, chunks[index], index);
  };
  int64_t elements = 0;
  for (const Chunk& chunk : chunks) elements += chunk.stop - chunk.start;

  std::vector<std::thread> helpers;
  try {
    for (int64_t count = 2; count <= threads && count * ELEMENTS_PER_THREAD <= elements; ++count) {
      helpers.emplace_back(work);
    }
  } catch (const std::system_error&) {
    // At a container's thread limit, the threads that did start do all the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}
