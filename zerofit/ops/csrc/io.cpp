// Asynchronous file I/O on a few threads. Unlike libaio it needs no library, and works on every file system.
#include <errno.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "common.h"

namespace {

constexpr int32_t END_OF_FILE = -1;

struct Request {
  int64_t blocks_left;
  int32_t error;
};

struct Block {
  Request* request;
  int32_t descriptor;
  bool writes;
  char* memory;
  int64_t size, offset;
};

// Gives 0, an errno, or END_OF_FILE.
int32_t transfer(Block block) {
  while (block.size > 0) {
    ssize_t done = block.writes ? pwrite(block.descriptor, block.memory, block.size, block.offset)
                                : pread(block.descriptor, block.memory, block.size, block.offset);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return done < 0 ? errno : END_OF_FILE;
    block.memory += done, block.offset += done, block.size -= done;
  }
  return 0;
}

struct Queue {
  std::mutex mutex;
  std::condition_variable has_work, has_finished;
  std::deque<Block> blocks;
  std::vector<std::thread> threads;
  bool closing = false;

  void work() {
    std::unique_lock lock(mutex);
    while (true) {
      has_work.wait(lock, [&] { return closing || !blocks.empty(); });
      if (blocks.empty()) return;
      Block block = blocks.front();
      blocks.pop_front();
      lock.unlock();
      int32_t error = transfer(block);
      lock.lock();
      if (error) block.request->error = error;
      if (--block.request->blocks_left == 0) has_finished.notify_all();
    }
  }
};

}  // namespace

// Finishes what is queued first.
ZF_EXPORT void zf_io_close(Queue* queue) {
  {
    std::lock_guard lock(queue->mutex);
    queue->closing = true;
  }
  queue->has_work.notify_all();
  for (std::thread& thread : queue->threads) thread.join();
  delete queue;
}

// Null if the threads cannot be started.
ZF_EXPORT Queue* zf_io_open(int32_t threads) {
  Queue* queue = new Queue;
  try {
    while (threads-- > 0) queue->threads.emplace_back([queue] { queue->work(); });
  } catch (const std::system_error&) {
    zf_io_close(queue);
    return nullptr;
  }
  return queue;
}

// The transfer is cut into blocks, so that the disk has several to work on at once.
ZF_EXPORT Request* zf_io_submit(Queue* queue, int32_t descriptor, int32_t writes, char* memory, int64_t size,
                                int64_t offset, int64_t block_size) {
  Request* request = new Request{(size + block_size - 1) / block_size, 0};
  {
    std::lock_guard lock(queue->mutex);
    for (int64_t at = 0; at < size; at += block_size) {
      int64_t length = size - at < block_size ? size - at : block_size;
      queue->blocks.push_back({request, descriptor, writes != 0, memory + at, length, offset + at});
    }
  }
  queue->has_work.notify_all();
  return request;
}

// Call it once for each request. Gives 0, an errno, or END_OF_FILE.
ZF_EXPORT int32_t zf_io_wait(Queue* queue, Request* request) {
  std::unique_lock lock(queue->mutex);
  queue->has_finished.wait(lock, [&] { return request->blocks_left == 0; });
  int32_t error = request->error;
  delete request;
  return error;
}
