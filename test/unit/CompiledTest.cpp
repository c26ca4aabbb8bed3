// Compiled graphs against the reference interpreter, through the C API.
#include "raddle-c/compiler.h"
#include "raddle/Compiler/Program.h"
#include "raddle/Reference/Interpreter.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

using namespace raddle;

namespace {

constexpr llvm::StringLiteral kChain = R"(
  !q = tensor<?x4x?x24xf32>
  !k = tensor<?x2x?x24xf32>
  func.func @f(%q: !q, %k: !k) -> !q {
    %causal = raddle.mask.causal
    %window = raddle.mask.window 50
    %a = raddle.attention %q, %k, %k mask(%window) : !q, !k, !k -> !q
    %b = raddle.attention %a, %k, %k mask(%causal) : !q, !k, !k -> !q
    return %b : !q
  })";

struct Floats {
  explicit Floats(std::vector<int64_t> sizes)
      : shape(std::move(sizes)), values(llvm::product_of(shape), NAN) {}

  DLTensor tensor() {
    return {values.data(), {kDLCPU, 0}, 4, {kDLFloat, 32, 1}, shape.data(), nullptr, 0};
  }
  reference::Array wide() const { return {shape, {values.begin(), values.end()}, {}}; }

  std::vector<int64_t> shape;
  std::vector<float> values;
};

TEST(Compiled, MatchesTheReferenceWithAWorkspaceOfNaN) {
  RaddleModule *module = nullptr;
  ASSERT_EQ(raddle_compile({kChain.data(), kChain.size(), nullptr}, "cpu", nullptr, &module),
            RADDLE_OK);
  const RaddleFunction *function = raddle_module_function(module, 0);
  std::unique_ptr<Program> program = llvm::cantFail(Program::parse(kChain, ""));
  auto graph = program->module().lookupSymbol<mlir::func::FuncOp>("f");

  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  auto upTo = [&](int64_t n) { return std::uniform_int_distribution<int64_t>(0, n)(random); };
  for (int trial = 0; trial < 20; ++trial) {
    Floats q({upTo(3), 4, upTo(150), 24}), k({q.shape[0], 2, upTo(150), 24}), out(q.shape);
    for (Floats *input : {&q, &k})
      std::ranges::generate(input->values, [&] { return normal(random); });
    DLTensor inputs[] = {q.tensor(), k.tensor()}, output = out.tensor();
    size_t bytes = 0;
    ASSERT_EQ(raddle_workspace_bytes(function, inputs, 2, &bytes), RADDLE_OK);
    ASSERT_EQ(bytes, q.values.size() * sizeof(float));
    Floats workspace(q.shape);
    ASSERT_EQ(raddle_call(function, inputs, 2, &output, 1, workspace.values.data(), bytes, nullptr),
              RADDLE_OK);
    std::vector<reference::Array> expected =
        llvm::cantFail(reference::evaluate(graph, {q.wide(), k.wide()}));
    for (auto [actual, exact] : llvm::zip_equal(out.values, expected[0].reals))
      ASSERT_NEAR(actual, exact, 5e-5) << "trial " << trial;
  }
  raddle_module_free(module);
}

TEST(Compiled, RefusesNullArguments) {
  RaddleModule *module = nullptr;
  char *json = nullptr;
  const RaddleSource source = {kChain.data(), kChain.size(), nullptr}, none = {nullptr, 9, nullptr};
  EXPECT_EQ(raddle_compile(source, "cpu", nullptr, nullptr), RADDLE_INVALID_ARGUMENT);
  EXPECT_EQ(raddle_compile(none, "cpu", nullptr, &module), RADDLE_INVALID_ARGUMENT);
  EXPECT_EQ(raddle_plan(source, "cpu", nullptr, nullptr), RADDLE_INVALID_ARGUMENT);
  EXPECT_EQ(raddle_plan(none, "cpu", nullptr, &json), RADDLE_INVALID_ARGUMENT);
}

} // namespace
