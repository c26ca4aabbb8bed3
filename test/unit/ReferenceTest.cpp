// The reference interpreter, against answers worked out by hand.
#include "raddle/Compiler/Program.h"
#include "raddle/Reference/Interpreter.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

using namespace raddle;
using reference::Array;

namespace {

/// Attention of one head with head dim 1, where `v[j] = j + 1`. Returns out and lse.
std::vector<Array> attend(const std::string &mask, const std::string &options,
                          const std::vector<double> &q, const std::vector<double> &k) {
  std::string text = R"(
    !t = tensor<1x1x?x1xf32>
    !l = tensor<1x1x?xf32>
    func.func @f(%q: !t, %k: !t, %v: !t) -> (!t, !l) {
      %zero = arith.constant 0 : i64
      %minus = arith.constant -1.0 : f32
      %m = raddle.mask.)" +
                     mask + R"(
      %out, %lse = raddle.attention %q, %k, %v )" +
                     options + R"( : !t, !t, !t -> !t, !l
      return %out, %lse : !t, !l
    })";
  std::unique_ptr<Program> program = llvm::cantFail(Program::parse(text, ""));
  std::vector<double> v;
  while (v.size() < k.size())
    v.push_back(static_cast<double>(v.size() + 1));
  auto array = [](const std::vector<double> &x) { return Array{{1, 1, std::ssize(x), 1}, x, {}}; };
  return llvm::cantFail(reference::evaluate(program->module().lookupSymbol<mlir::func::FuncOp>("f"),
                                            {array(q), array(k), array(v)}));
}

void expectNear(const Array &actual, const std::vector<double> &expected) {
  ASSERT_EQ(actual.reals.size(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i)
    EXPECT_DOUBLE_EQ(actual.reals[i], expected[i]) << "row " << i;
}

TEST(Reference, WeighsByTheExponentialsOfScaledScores) {
  std::vector<Array> results = attend("causal", "", {1}, {0, std::log(3.0)});
  expectNear(results[0], {1.75});
  expectNear(results[1], {std::log(4.0)});
  expectNear(attend("causal", "scale(%minus)", {1}, {0, std::log(3.0)})[0], {1.25});
}

TEST(Reference, AlignsMasksBottomRightUnlessTold) {
  expectNear(attend("causal", "mask(%m)", {0, 0}, {0, 0, 0, 0})[0], {2, 2.5});
  expectNear(attend("causal", "mask(%m) q_start(%zero : i64)", {0, 0}, {0, 0, 0, 0})[0], {1, 1.5});
}

TEST(Reference, NeverReadsKeysBeforeTheWindow) {
  expectNear(attend("window 2", "mask(%m)", {0, 0}, {NAN, 0, 0, 0})[0], {2.5, 3.5});
}

TEST(Reference, GivesZeroAndMinusInfinityToRowsThatSeeNothing) {
  std::vector<Array> results = attend("causal", "mask(%m)", {0, 0, 0}, {0, 0});
  expectNear(results[0], {0, 1, 1.5});
  expectNear(results[1], {-INFINITY, 0, std::numbers::ln2});
}

} // namespace
