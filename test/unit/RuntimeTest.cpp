// The C API, on a module written by hand: no compiler is linked here.
#include "raddle-c/runtime.h"

#include <gtest/gtest.h>

#include <cstddef>
#include <numeric>
#include <thread>

namespace {

// Modules in format 1 depend on these.
static_assert(sizeof(RaddleAxis) == 24 && sizeof(RaddleParameter) == 40);
static_assert(sizeof(RaddleFunctionEntry) == 48 && sizeof(RaddleKernelEntry) == 24);
static_assert(offsetof(RaddleModuleTable, uses) == 64 && offsetof(RaddleServices, launch) == 40);
// And those in format 2 on these too.
static_assert(sizeof(RaddleUse) == 48 && sizeof(RaddleStride) == 16);

const RaddleServices &servicesOf(RaddleCall *call) {
  return **reinterpret_cast<const RaddleServices **>(call);
}

// add(x, n) -> y, with y = x + n. Its words are x, its size, its stride, n, y, its size, its
// stride.
int64_t prepare(RaddleCall *call, const int64_t *words) {
  if (words[3] < 0)
    servicesOf(call).refuse(call, "n is {}", &words[3]);
  return 32;
}

void run(RaddleCall *call, const int64_t *words, void *workspace) {
  servicesOf(call).zero(call, workspace, 32);
  auto work = [](const int64_t *given, int64_t item, void *tiles) {
    auto *own = static_cast<int32_t *>(tiles);
    *own = reinterpret_cast<const int32_t *>(given[0])[item];
    reinterpret_cast<int32_t *>(given[4])[item] = *own + static_cast<int32_t>(given[3]);
  };
  servicesOf(call).parallel(call, work, words, words[1], sizeof(int32_t));
}

constexpr RaddleAxis kAxis = {RADDLE_DYNAMIC, 0, 0};
constexpr RaddleParameter kParameters[] = {
    {"x", kDLInt, 32, 1, &kAxis}, {"n", kDLInt, 32, 0, nullptr}, {"y", kDLInt, 32, 1, &kAxis}};
constexpr RaddleFunctionEntry kAdd = {"add", 2, 1, kParameters, prepare, run};
constexpr RaddleModuleTable kTable = {
    RADDLE_MODULE_MAGIC, 1, "cpu", 1, 1, &kAdd, 0, nullptr, nullptr};

struct Arrays {
  Arrays() { std::iota(x.begin(), x.end(), 0); }

  RaddleStatus call(const RaddleFunction *function) {
    return raddle_call(function, inputs, 2, &output, 1, workspace, workspaceBytes, nullptr);
  }

  int64_t size = 1000, n = 7;
  std::vector<int32_t> x = std::vector<int32_t>(1000), y = std::vector<int32_t>(1000, -1);
  DLTensor inputs[2] = {{x.data(), {kDLCPU, 0}, 1, {kDLInt, 32, 1}, &size, nullptr, 0},
                        {&n, {kDLCPU, 0}, 0, {kDLInt, 64, 1}, nullptr, nullptr, 0}};
  DLTensor output = {y.data(), {kDLCPU, 0}, 1, {kDLInt, 32, 1}, &size, nullptr, 0};
  alignas(16) char memory[48] = {1};
  void *workspace = memory;
  size_t workspaceBytes = 32;
};

class Runtime : public testing::Test {
protected:
  void SetUp() override {
    ASSERT_EQ(raddle_module_adopt(&kTable, nullptr, nullptr, &module), RADDLE_OK);
    ASSERT_EQ(raddle_module_find(module, "add", &add), RADDLE_OK);
  }
  void TearDown() override { raddle_module_free(module); }

  template <typename Change> void expectRefusal(const char *message, Change change) {
    Arrays arrays;
    change(arrays);
    EXPECT_EQ(arrays.call(add), RADDLE_INVALID_ARGUMENT) << message;
    EXPECT_STREQ(raddle_last_error(), message);
    EXPECT_EQ(arrays.y[0], -1) << message;
  }

  RaddleModule *module = nullptr;
  const RaddleFunction *add = nullptr;
};

TEST_F(Runtime, AnswersQueriesAndRuns) {
  Arrays arrays;
  size_t bytes = 0;
  int64_t shape = 0, launches = raddle_launch_count();
  ASSERT_EQ(raddle_workspace_bytes(add, arrays.inputs, 2, &bytes), RADDLE_OK);
  ASSERT_EQ(raddle_output_shape(add, arrays.inputs, 2, 0, &shape), RADDLE_OK);
  EXPECT_EQ(bytes, 32U);
  EXPECT_EQ(shape, 1000);
  ASSERT_EQ(arrays.call(add), RADDLE_OK);
  EXPECT_EQ(arrays.y[999], 1006);
  EXPECT_EQ(arrays.memory[0], 0);
  EXPECT_EQ(raddle_launch_count(), launches + 1);
}

TEST_F(Runtime, ServesManyThreadsAtOnce) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([this, t] {
      for (int round = 0; round < 200; ++round) {
        Arrays arrays;
        arrays.n = t + round;
        ASSERT_EQ(arrays.call(add), RADDLE_OK);
        ASSERT_EQ(std::reduce(arrays.y.begin(), arrays.y.end()), 499500 + 1000 * arrays.n);
      }
    });
  }
}

TEST_F(Runtime, RefusesBadArrays) {
  int64_t two = 2, fewer = 999;
  expectRefusal("x holds f32, expected i32", [](Arrays &a) { a.inputs[0].dtype.code = kDLFloat; });
  expectRefusal("x has 0 axes, expected [?]", [](Arrays &a) { a.inputs[0].ndim = 0; });
  expectRefusal("y has shape [999], expected [1000]", [&](Arrays &a) { a.output.shape = &fewer; });
  expectRefusal("x has an axis of 536870913 elements; the limit is 536870912",
                [](Arrays &a) { a.size = RADDLE_MAX_AXIS + 1; });
  expectRefusal("x has a stride of 2 along its last axis, which must be contiguous",
                [&](Arrays &a) { a.inputs[0].strides = &two; });
  expectRefusal("x is not aligned to the size of its elements",
                [](Arrays &a) { a.inputs[0].byte_offset = 2; });
  expectRefusal("x has a null address", [](Arrays &a) { a.inputs[0].data = nullptr; });
  expectRefusal("y is on a GPU, but the function was compiled for cpu",
                [](Arrays &a) { a.output.device.device_type = kDLCUDA; });
  expectRefusal("y is written, so it must not overlap x",
                [](Arrays &a) { a.output.data = a.x.data(); });
}

TEST_F(Runtime, RefusesBadScalarsAndWorkspaces) {
  expectRefusal("n is -3", [](Arrays &a) { a.n = -3; });
  expectRefusal("n is 4294967296, which does not fit an i32",
                [](Arrays &a) { a.n = int64_t{1} << 32; });
  expectRefusal("n must be one i32 on the CPU, got f64 with 0 axes",
                [](Arrays &a) { a.inputs[1].dtype.code = kDLFloat; });
  expectRefusal("the workspace has 31 bytes, but the call needs 32",
                [](Arrays &a) { a.workspaceBytes = 31; });
  expectRefusal("the workspace must start at a multiple of 16 bytes",
                [](Arrays &a) { a.workspace = a.memory + 8; });
  expectRefusal("the workspace is written, so it must not overlap y",
                [](Arrays &a) { a.workspace = a.y.data(); });
}

TEST_F(Runtime, RefusesBadCountsAndNames) {
  Arrays arrays;
  EXPECT_EQ(raddle_call(add, arrays.inputs, 1, &arrays.output, 1, nullptr, 0, nullptr),
            RADDLE_INVALID_ARGUMENT);
  EXPECT_STREQ(raddle_last_error(), "add takes 2 inputs, got 1");
  EXPECT_EQ(raddle_call(add, arrays.inputs, 2, nullptr, 0, nullptr, 0, nullptr),
            RADDLE_INVALID_ARGUMENT);
  EXPECT_STREQ(raddle_last_error(), "add has 1 outputs, got 0");
  EXPECT_EQ(arrays.call(nullptr), RADDLE_INVALID_ARGUMENT);
  EXPECT_EQ(raddle_module_find(module, "sub", &add), RADDLE_INVALID_ARGUMENT);
  EXPECT_STREQ(raddle_last_error(), "the module has no function 'sub'; it has add");
}

TEST(Module, RefusesWhatItCannotRunAndReleasesItsOwner) {
  auto refusal = [](auto change) {
    RaddleModuleTable table = kTable;
    change(table);
    RaddleModule *module = nullptr;
    bool released = false;
    auto release = [](void *flag) { *static_cast<bool *>(flag) = true; };
    EXPECT_NE(raddle_module_adopt(&table, release, &released, &module), RADDLE_OK);
    EXPECT_TRUE(released);
    return std::string(raddle_last_error());
  };
  EXPECT_EQ(refusal([](auto &table) { table.magic = 0; }), "this is not a Raddle module's table");
  EXPECT_EQ(refusal([](auto &table) { table.format = 5; }),
            "the module has format 5, but this runtime reads formats 1 to 4; upgrade Raddle");
  EXPECT_EQ(refusal([](auto &table) { table.target = "sm_200"; }),
            "the module is for sm_200, which this runtime cannot run");
  EXPECT_EQ(refusal([](auto &table) { table.cpu_level = 5; }),
            "the module needs an x86-64-v5 processor, and this is none");
}

} // namespace
