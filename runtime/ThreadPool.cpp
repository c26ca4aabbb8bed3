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
/// A waiting thread spins at first, then offers its core to others, and then sleeps.
constexpr std::chrono::microseconds kSpinning(25), kPolling(100);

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
    work = function;
    words = arguments;
    items = count;
    next = 0;
    if (count > 1) {
      open = true;
      ++jobs;
      wake(started);
    }
    drain(0);
    open = false;
    await(finished, [&] { return helpers == 0; });
  }

private:
  /// Polls before it sleeps, and without the lock, since waking a thread takes as long as a small
  /// kernel.
  template <typename Test> void await(std::condition_variable &changed, Test holds) {
    auto start = std::chrono::steady_clock::now();
    while (!holds()) {
      auto waited = std::chrono::steady_clock::now() - start;
      if (waited < kSpinning) {
        __builtin_ia32_pause();
      } else if (waited < kPolling) {
        std::this_thread::yield();
      } else {
        std::unique_lock lock(sleeping);
        changed.wait(lock, holds);
        return;
      }
    }
  }

  void wake(std::condition_variable &changed) {
    // A thread that missed the change is asleep once the lock is free.
    sleeping.lock();
    sleeping.unlock();
    changed.notify_all();
  }

  void drain(int index) {
    for (int64_t item = next++; item < items; item = next++)
      work(words, item, tiles[index].data());
  }

  [[noreturn]] void serve(int index) {
    for (uint64_t seen = 0;;) {
      await(started, [&] { return jobs != seen; });
      seen = jobs;
      // A helper counts itself before it looks, so `run` waits for each one that saw its job open.
      ++helpers;
      if (open)
        drain(index);
      if (--helpers == 0 && !open)
        wake(finished);
    }
  }

  std::mutex running, sleeping;
  std::condition_variable started, finished;
  std::vector<std::vector<CacheLine>> tiles;
  RaddleWorkItem work = nullptr;
  const int64_t *words = nullptr;
  int64_t items = 0;
  std::atomic<bool> open = false;
  /// Idle threads poll `jobs`, and busy ones write `next`.
  alignas(CacheLine) std::atomic<uint64_t> jobs = 0;
  alignas(CacheLine) std::atomic<int64_t> next = 0;
  alignas(CacheLine) std::atomic<int64_t> helpers = 0;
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
