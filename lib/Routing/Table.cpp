#include "Routing/Table.h"

namespace raddle {
namespace {

constexpr Choice kSm90Table[] = {
    {64,
     {.rows = 192, .keys = 128, .stages = 4, .prefetch = true, .overlap = true, .turns = true},
     "narrow heads are bound by the exponentials, which three consumers hide best",
     {.rows = 64, .keys = 128, .stages = 2, .prefetch = true, .once = true},
     {60, 20, 130},
     88,
     {.rows = 64, .keys = 64, .stages = 2, .prefetch = true, .overlap = true, .resident = 3},
     384,
     1024},
    {128,
     {.rows = 128,
      .keys = 128,
      .stages = 2,
      .prefetch = true,
      .overlap = true,
      .hold = true,
      .turns = true,
      .lazy = true},
     "a square tile wastes least on a mask's edge, and leaves room to prefetch queries",
     {.rows = 64, .keys = 64, .stages = 2, .prefetch = true, .once = true},
     {96, 35, 200},
     91,
     {.rows = 64, .keys = 64, .stages = 2, .prefetch = true, .overlap = true, .resident = 2},
     192,
     256,
     {.rows = 192, .keys = 64, .stages = 4, .prefetch = true, .overlap = true, .turns = true}},
    {192,
     {.rows = 128,
      .keys = 96,
      .stages = 2,
      .overlap = true,
      .hold = true,
      .turns = true,
      .lazy = true},
     "two stages fit shared memory, and more keys lose on short sequences",
     {.rows = 64, .keys = 64, .stages = 2, .prefetch = true, .once = true},
     {90, 40, 160},
     97},
    {256,
     {.rows = 128,
      .keys = 80,
      .stages = 2,
      .overlap = true,
      .hold = true,
      .turns = true,
      .lazy = true},
     "the most keys that fit two stages in shared memory",
     {.rows = 64, .keys = 64, .stages = 2, .prefetch = true, .once = true},
     {84, 50, 125},
     98},
    {512,
     {.rows = 128, .keys = 32, .stages = 2, .width = 256},
     "a consumer's registers hold the sums of 256 channels",
     {.rows = 64, .keys = 32, .stages = 2, .width = 256},
     {86, 30, 120}},
    {576,
     {.rows = 64, .keys = 32, .stages = 2, .width = 256},
     "a consumer's registers hold the sums of 256 channels",
     {.rows = 64, .keys = 32, .stages = 2, .width = 256},
     {100, 20, 120}},
};

// A decode's one consumer is too slow for codes, which come twice as fast, so two blocks are
// resident.
constexpr const char *kWhyWidened = "the copiers widen each tile of codes for the dots";
constexpr Tiling kWidenedSplit = {
    .rows = 64, .keys = 64, .stages = 1, .prefetch = true, .once = true, .ahead = 2, .resident = 2};
constexpr Choice kWidenedTable[] = {
    {128,
     {.rows = 128,
      .keys = 128,
      .stages = 2,
      .prefetch = true,
      .overlap = true,
      .turns = true,
      .ahead = 1},
     kWhyWidened,
     kWidenedSplit,
     {96, 35, 100},
     88},
    {256,
     {.rows = 128,
      .keys = 64,
      .stages = 2,
      .overlap = true,
      .hold = true,
      .turns = true,
      .ahead = 1,
      .lazy = true},
     kWhyWidened,
     {.rows = 64, .keys = 64, .stages = 2, .once = true, .ahead = 2},
     {84, 50, 65}},
};

// A decode uses each key too seldom to pay for widening it, and has rows of its dots to spare.
// The dots of wide heads leave shared memory no time to widen k as well as v.
constexpr Choice kPairedTable[] = {
    {.widest = 128,
     .tiling = kWidenedTable[0].tiling,
     .why = kWhyWidened,
     .split = {.rows = 32, .keys = 128, .stages = 2, .once = true, .resident = 2, .fp8 = true},
     .times = {60, 35, 100},
     .guessCost = 88,
     .tall = {.rows = 192,
              .keys = 80,
              .stages = 2,
              .prefetch = true,
              .overlap = true,
              .ahead = 2,
              .paired = true}},
    {256,
     {.rows = 128,
      .keys = 80,
      .stages = 2,
      .overlap = true,
      .hold = true,
      .ahead = 2,
      .paired = true,
      .lazy = true},
     "q meets the codes of k as pairs of codes, so the copiers widen only v",
     kWidenedTable[1].split,
     kWidenedTable[1].times,
     95}};

constexpr const char *kWhyFp8 =
    "both dots take E4M3, so the exponentials bound it, which three consumers hide best";
constexpr Choice kFp8Table[] = {
    {128,
     {.rows = 192, .keys = 128, .stages = 3, .prefetch = true, .turns = true, .fp8 = true},
     kWhyFp8,
     {.rows = 64, .keys = 128, .stages = 2, .once = true, .resident = 2, .fp8 = true},
     {96, 35, 130}},
    {256,
     {.rows = 192,
      .keys = 128,
      .stages = 2,
      .prefetch = true,
      .turns = true,
      .width = 128,
      .fp8 = true},
     kWhyFp8,
     {.rows = 64, .keys = 128, .stages = 2, .prefetch = true, .width = 128, .fp8 = true},
     {84, 50, 85}},
};

/// For any views of q, k and v, by the width of the computed type. They fit any GPU.
constexpr const char *kWhySquare =
    "the consumers work out the tiles of a view, on tiles that fit any GPU";
constexpr Choice squareChoice(int64_t channels) {
  Tiling tiling = {.rows = 64, .keys = 64, .stages = 2, .depth = channels, .width = channels};
  return {576, tiling, kWhySquare, tiling, {100, 4, 0}};
}
constexpr Choice kSquareHalves[] = {squareChoice(128)}, kSquareSingles[] = {squareChoice(64)},
                 kSquareDoubles[] = {squareChoice(32)};

constexpr Tiling kHalfWide = {.rows = 64, .keys = 64, .stages = 2, .depth = 64, .width = 256};
constexpr Choice kSm80Table[] = {
    {64,
     {.rows = 128, .keys = 128, .stages = 2, .lazy = true},
     "the most keys whose scores fit the registers of four warps",
     {.rows = 64, .keys = 128, .stages = 2},
     {66, 8, 80}},
    {128,
     {.rows = 128, .keys = 64, .stages = 2, .lazy = true},
     "the most keys whose scores fit the registers of four warps",
     {.rows = 64, .keys = 64, .stages = 2},
     {66, 8, 95},
     93},
    {192,
     {.rows = 64, .keys = 96, .stages = 1, .lazy = true},
     "many keys in one stage beat few in two",
     {.rows = 64, .keys = 64, .stages = 1},
     {112, 17, 155}},
    {256,
     {.rows = 64, .keys = 64, .stages = 1, .lazy = true},
     "many keys in one stage beat few in two",
     {.rows = 64, .keys = 64, .stages = 1},
     {112, 17, 155}},
    {576,
     kHalfWide,
     "a head does not fit shared memory, so it is taken in parts",
     kHalfWide,
     {100, 4, 0}},
};

constexpr const char *kWhySingle = "split products keep the precision, on tiles that fit any GPU";
constexpr const char *kWhyWide = "multiply-adds keep the full precision, on tiles that fit any GPU";
constexpr Tiling kSingle = {.rows = 64, .keys = 32, .stages = 2};
constexpr Tiling kSingleWide = {.rows = 64, .keys = 32, .stages = 2, .depth = 64, .width = 128};
constexpr Choice kSingleTable[] = {
    {64, {.rows = 64, .keys = 64, .stages = 1}, kWhySingle, kSingle, {100, 4, 0}},
    {128, kSingle, kWhySingle, kSingle, {100, 4, 0}},
    {576, kSingleWide, kWhySingle, kSingleWide, {100, 4, 0}}};

constexpr Tiling kDoubleWide = {.rows = 64, .keys = 32, .stages = 2, .depth = 32, .width = 64};
constexpr Choice kDoubleTable[] = {{64, kSingle, kWhyWide, kSingle, {100, 4, 0}},
                                   {576, kDoubleWide, kWhyWide, kDoubleWide, {100, 4, 0}}};

constexpr Choice kCpuTable[] = {
    {1024,
     {.rows = 64, .keys = 64},
     "a step's tiles stay in a core's own cache",
     {.rows = 16, .keys = 64}},
};

/// A fair number of them.
constexpr int64_t kCores = 16;

Table tableForViews(const TargetInfo &target, const AttentionProblem &problem) {
  int64_t bytes = infoOf(problem.computed()).bytes(),
          widest = std::max(problem.headDim, problem.valueDim);
  llvm::ArrayRef<Choice> square = bytes == 2   ? kSquareHalves
                                  : bytes == 4 ? kSquareSingles
                                               : kSquareDoubles;
  bool hopper = target.hasWgmma && target.hasTma, producer = hopper && bytes == 2;
  // The rings of a bias or a mask's array do not fit beside wide heads.
  bool fits = widest <= (problem.arrayBytes.empty() ? 256 : 128) && problem.route != "composed";
  if (hopper && target.hasFp8 && fits && problem.suitsFp8 && problem.arrayBytes.empty())
    return {kFp8Table, square[0].tiling, target.multiprocessors, /*producer=*/true};
  // Invariant bits and listed blocks of 64 both need other steps than those of FP8.
  if (producer && target.hasFp8 && fits && problem.suitsCodePairs && problem.arrayBytes.empty() &&
      (widest <= kPairedTable[0].widest ||
       problem.headDim % infoOf(ElementType::E4M3).wgmmaDepth == 0) &&
      !problem.invariant && !problem.list)
    return {kPairedTable, square[0].tiling, target.multiprocessors, /*producer=*/true};
  if (producer && fits && problem.queryStorage == Storage::Plain &&
      problem.keyStorage != Storage::Elements && problem.valueStorage != Storage::Elements)
    return {kWidenedTable, square[0].tiling, target.multiprocessors, /*producer=*/true};
  return {square, square[0].tiling, (producer ? 1 : 2) * target.multiprocessors, producer,
          /*square=*/true};
}

} // namespace

Table tableFor(const TargetInfo &target, const AttentionProblem &problem) {
  if (!target.isGpu)
    return {kCpuTable, {.rows = 16, .keys = 64, .depth = 256, .width = 256}, kCores};
  if (problem.hasViews())
    return tableForViews(target, problem);
  ElementType computed = problem.computed();
  bool tensorCores = infoOf(computed).wgmmaDepth != 0;
  if (tensorCores && target.hasWgmma && target.hasTma)
    return {kSm90Table, kHalfWide, target.multiprocessors, /*producer=*/true};
  // Without a producer, two blocks share a multiprocessor.
  int64_t fill = 2 * target.multiprocessors;
  if (tensorCores)
    return {kSm80Table, kHalfWide, fill};
  if (computed == ElementType::F64)
    return {kDoubleTable, kDoubleWide, fill};
  return {kSingleTable, kSingleWide, fill};
}

} // namespace raddle
