#include "ThreadPool.h"

#include "Failure.h"

#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <pthread.h>
#include <sched.h>
#include <thread>
#include <vector>

namespace raddle::runtime {
namespace {

constexpr int kMaxThreads = 1024;
constexpr std::chrono::microseconds kPolling(100);

struct alignas(64) CacheLine {
  char bytes[64];
};

int threadCount() {
  if (const char *text = std::getenv("RADDLE_NUM_THREADS"); text && *text) {
    int count = 0;
    auto [end, error] = std::from_chars(text, text + std::strlen(text), count);
    if (error != std::errc() || *end != '\0' || count < 1 || count > kMaxThreads)
      refuse("RADDLE_NUM_THREADS is '", text, "', expected a number from 1 to ", kMaxThreads);
    return count;
  }
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

class Pool {
public:
  explicit Pool(int threads) : tiles(threads) {
    try {
      for (int index = 1; index < threads; ++index)
        std::thread([this, index] { serve(index); }).detach();
    } catch (const std::system_error &) { // NOLINT(bugprone-empty-catch): fewer threads will do.
    }
  }

  void run(RaddleWorkItem function, const int64_t *arguments, int64_t count, int64_t tileBytes) {
    std::scoped_lock oneJob(running);
    for (std::vector<CacheLine> &memory : tiles)
      memory.resize(std::max(memory.size(), tileBytes / sizeof(CacheLine) + 1));
    {
      std::scoped_lock lock(state);
      work = function;
      words = arguments;
      items = count;
      next = 0;
    }
    if (count > 1)
      started.notify_all();
    drain(0);
    await(finished, [&] { return helpers == 0; });
  }

private:
  /// Returns with `state` locked. It polls before it sleeps, since waking a thread takes as long as
  /// a small kernel.
  template <typename Test>
  std::unique_lock<std::mutex> await(std::condition_variable &changed, Test holds) {
    auto end = std::chrono::steady_clock::now() + kPolling;
    while (!holds() && std::chrono::steady_clock::now() < end)
      std::this_thread::yield();
    std::unique_lock lock(state);
    changed.wait(lock, holds);
    return lock;
  }

  void drain(int index) {
    for (int64_t item = next++; item < items; item = next++)
      work(words, item, tiles[index].data());
  }

  [[noreturn]] void serve(int index) {
    while (true) {
      std::unique_lock lock = await(started, [&] { return next < items; });
      ++helpers;
      lock.unlock();
      drain(index);
      lock.lock();
      if (--helpers == 0)
        finished.notify_one();
    }
  }

  std::mutex running, state;
  std::condition_variable started, finished;
  std::vector<std::vector<CacheLine>> tiles;
  RaddleWorkItem work = nullptr;
  const int64_t *words = nullptr;
  std::atomic<int64_t> items = 0, next = 0, helpers = 0;
};

std::mutex poolMutex;
/// Never destroyed, since its threads never end.
Pool *currentPool = nullptr;

Pool &pool() {
  // A forked child has none of the threads, so it starts a pool of its own.
  [[maybe_unused]] static int registered =
      pthread_atfork([] { poolMutex.lock(); }, [] { poolMutex.unlock(); },
                     [] {
                       currentPool = nullptr;
                       poolMutex.unlock();
                     });
  std::scoped_lock lock(poolMutex);
  if (!currentPool)
    currentPool = new Pool(threadCount());
  return *currentPool;
}

} // namespace

void parallelFor(RaddleWorkItem work, const int64_t *words, int64_t items, int64_t tileBytes) {
  pool().run(work, words, items, tileBytes);
}

} // namespace raddle::runtime
