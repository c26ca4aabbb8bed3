// The router, as a C++ program calls it.
#include "mlir/AsmParser/AsmParser.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "raddle/Routing/Work.h"

#include <gtest/gtest.h>

using namespace raddle;
using enum ElementType;

namespace {

AttentionProblem decode() {
  AttentionProblem problem;
  problem.queryHeads = 32;
  problem.kvHeads = 8;
  problem.headDim = problem.valueDim = 128;
  return problem;
}

int64_t fillOf(const AttentionProblem &problem) {
  return llvm::cantFail(routeAttention(problem, Target::Sm90a)).cases.split->fill;
}

TEST(Router, AWidthAloneStandsForAFloat) {
  AttentionProblem problem = decode();
  for (auto [bytes, fill, sum] : {std::tuple(2, 1, 4), std::tuple(4, 2, 4), std::tuple(8, 2, 8)}) {
    problem.elementBytes = bytes;
    EXPECT_EQ(fillOf(problem), fill * kMultiprocessors);
    EXPECT_EQ(problem.sumBytes(), sum);
    EXPECT_EQ(problem.keyBytes(), 256 * bytes);
  }
}

TEST(Router, TheComputedTypePicksTheTableAndTheStoredOnesSizeTheKeys) {
  AttentionProblem problem = decode();
  problem.types = {.q = BF16, .k = F32, .v = F16};
  EXPECT_EQ(fillOf(problem), kMultiprocessors);
  EXPECT_EQ(problem.keyBytes(), 128 * 4 + 128 * 2);

  MatmulProblem matmul;
  matmul.experts = 8;
  matmul.element = BF16;
  EXPECT_EQ(routeMatmul(matmul, Target::Sm90a).cases.size(), 5U);
  matmul.element = F32;
  EXPECT_EQ(routeMatmul(matmul, Target::Sm90a).cases.size(), 1U);
}

TEST(Router, AChangedWidthOverridesTheTypes) {
  AttentionProblem problem = decode();
  problem.types = {BF16, BF16, BF16};
  problem.elementBytes = 8;
  EXPECT_EQ(fillOf(problem), 2 * kMultiprocessors);
  EXPECT_EQ(problem.keyBytes(), 256 * 8);
}

TEST(Router, ABlockThatHasAMultiprocessorToItselfIsFaster) {
  AttentionProblem problem = decode();
  Split split = {.tiling = {}, .fill = 160, .times = {}, .multiprocessors = 80};
  Numbers m;
  auto timeOf = [&](int64_t sequences) {
    return Estimate(m, problem, split, {sequences, 64, 872}).tiled({.rows = 64});
  };
  EXPECT_EQ(timeOf(2), 70000);
  EXPECT_EQ(timeOf(3), 100000);
}

TEST(Router, ASplitWithoutACountIsForTheDefault) {
  mlir::MLIRContext context;
  context.loadDialect<RaddleDialect>();
  auto plan = PlanAttr::get(&context, 64, 64, 2, false, false, false, false, false, false, 0, 0);
  EXPECT_EQ(SplitAttr::get(&context, plan, 16, 132, 0, 0, 0).getMultiprocessors(),
            kMultiprocessors);
  EXPECT_EQ(createRoute({"sm_90a"})->getArgument(), "raddle-route");
}

TEST(ElementTypes, EachRowIsFoundByItsMLIRTypeAndItsDLPackType) {
  mlir::MLIRContext context;
  for (const ElementInfo &info : kElementTypes) {
    EXPECT_EQ(elementTypeOf(mlir::parseType(info.name, &context)), info.type);
    DLDataType type = {static_cast<uint8_t>(info.dlpackCode), static_cast<uint8_t>(info.bits), 1};
    EXPECT_EQ(elementTypeOf(type), info.type);
  }
  for (const char *other : {"i16", "ui32", "tf32", "f8E4M3FNUZ", "index"})
    EXPECT_EQ(elementTypeOf(mlir::parseType(other, &context)), std::nullopt) << other;
}

} // namespace
