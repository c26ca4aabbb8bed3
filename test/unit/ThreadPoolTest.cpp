#include "ThreadPool.h"

#include <atomic>
#include <bit>
#include <gtest/gtest.h>
#include <thread>
#include <vector>

namespace raddle::runtime {
namespace {

using namespace std::chrono_literals;

/// Longer than any thread polls.
constexpr auto kNap = 1ms;

template <typename Body> void forEach(int64_t items, Body body) {
  auto word = std::bit_cast<int64_t>(&body);
  parallelFor(
      [](const int64_t *words, int64_t item, void *) { (*std::bit_cast<Body *>(words[0]))(item); },
      &word, items, 0);
}

TEST(ThreadPool, RunsEachItemOnceBeforeItReturns) {
  for (int job = 0; job < 5000; ++job) {
    std::vector<int> runs(job % 37);
    forEach(std::ssize(runs), [&](int64_t item) {
      if (job % 100 == 0)
        std::this_thread::sleep_for(kNap);
      else if (job % 3 == 0)
        std::this_thread::yield();
      ++runs.at(item);
    });
    ASSERT_EQ(runs, std::vector<int>(runs.size(), 1)) << "in job " << job;
    if (job % 101 == 0)
      std::this_thread::sleep_for(kNap);
  }
}

TEST(ThreadPool, WakesEveryThread) {
  const char *count = std::getenv("RADDLE_NUM_THREADS");
  if (!count)
    GTEST_SKIP() << "needs RADDLE_NUM_THREADS";
  int threads = std::stoi(count);
  for (int job = 0; job < 20; ++job) {
    std::this_thread::sleep_for(job % 2 * kNap);
    std::atomic<int> arrived = 0, metAll = 0;
    auto end = std::chrono::steady_clock::now() + 10s;
    forEach(threads, [&](int64_t) {
      ++arrived;
      while (arrived < threads && std::chrono::steady_clock::now() < end)
        std::this_thread::yield();
      metAll += arrived == threads ? 1 : 0;
    });
    ASSERT_EQ(metAll, threads);
  }
}

} // namespace
} // namespace raddle::runtime
