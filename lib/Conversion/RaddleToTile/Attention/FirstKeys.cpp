#include "Conversion/RaddleToTile/Attention/FirstKeys.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

bool warmsFirstKeys(const AttentionProblem &problem) {
  return problem.balances() && problem.given.split->tiling.once && !problem.ragged &&
         !problem.raggedKeys;
}

/// The keys that one item takes, each in one KV head.
static int64_t keysOfItem(const Warmed &warmed) {
  constexpr int64_t kItemBytes = 256 << 10;
  int64_t bytes = 0;
  for (Value array : warmed.arrays) {
    auto type = cast<ViewType>(array.getType());
    bytes += type.getShape().back() * type.getElementBytes();
  }
  return Numbers::ceilDiv(kItemBytes, std::max<int64_t>(bytes, 1));
}

/// The sequences take turns, with this many keys each.
constexpr int64_t kRun = 16;

Value countFirstKeys(Host &host, const AttentionProblem &problem, const Warmed &warmed,
                     Value sequences, Value capacity) {
  // That is about what memory delivers meanwhile. It leaves the other multiprocessors to the next
  // kernel's start.
  int64_t most = problem.given.split->multiprocessors / 2, each = keysOfItem(warmed);
  Value keys = host.min(host.mul(sequences, capacity), most * each);
  return host.min(host.ceilDiv(host.mul(keys, problem.kvHeads), each), most);
}

void buildFirstKeys(TileBuilder &b, const AttentionProblem &problem, const Warmed &warmed,
                    Value item, Value sequences,
                    function_ref<std::pair<Value, Value>(Value)> keysOf) {
  int64_t each = keysOfItem(warmed);
  b.forSteps(b.i32(each), [&](Value step) {
    Value number = b.add(b.mul(item, each), step);
    auto next = [&](Term count) { return b.takeCoordinate(number, count); };
    Value head = next(std::max<int64_t>(problem.kvHeads, 1)), within = next(kRun),
          batch = next(b.max(sequences, 1));
    auto [begin, end] = keysOf(batch);
    Value slot = b.add(begin, b.add(b.mul(number, kRun), within));
    warmed.fetch(b, problem, b.select(b.lt(slot, end), batch, -1), head, slot);
  });
}

} // namespace raddle
