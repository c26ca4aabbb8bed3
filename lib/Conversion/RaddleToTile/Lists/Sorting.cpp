// An entry's place in the sorted list is the number of distinct entries below it, which two levels
// of bits give. The coarse level has a bit for each group of 32 values. The fine level has a word
// for each group that is in use, in their order:
//
//     entries   70, 3, 64, 3       coarse  bits 0 and 2       fine  word 0: bit 3
//                                                                   word 1: bits 0 and 6
//
// One round covers 2^21 values, or 2,048 groups that are in use. The next starts at the least entry
// that is left, so the time follows the list's length and not the cache's.
//
// Up to 2^16 values need only one level, with a bit for each of them. A list of steps, which has
// far fewer values to name, always takes that.
#include "Conversion/RaddleToTile/Lists/Sorting.h"

#include "Conversion/RaddleToTile/Lists/Warming.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

constexpr int64_t kWords = 2048, kBits = 32;
/// The values that one level of bits can name, and that two can.
constexpr int64_t kValues = kWords * kBits, kRoundValues = kValues * kBits;
constexpr int64_t kNoEntry = INT32_MAX;

/// A set of the numbers below `kWords * kBits`.
class BitSet {
public:
  BitSet(TileBuilder &b, StringRef name)
      : b(b), words(b.local(name, kWords)), before(b.local((name + "_before").str(), kWords)) {}

  void clear(Value word) const { b.make<WriteOp>(b.i32(0), words, word); }
  /// A number that is negative or too large is left out.
  void insert(Value number) const {
    b.make<UpdateOp>(Update::Or, bitOf(number), words, wordOf(number));
  }
  /// Counts the members in the first `used` words, after which `rankOf` works.
  Value count(Value used) const {
    return b.scan(used, [&](Value word) -> Values {
      Value own = b.make<math::CtPopOp>(b.make<ReadOp>(words, word).getValue());
      Value earlier = b.prefix(Combiner::Sum, own);
      b.make<WriteOp>(earlier, before, word);
      return {b.add(earlier, own)};
    })[0];
  }
  /// How many members are below `number`.
  Value rankOf(Value number) const {
    Value below = b.bitAnd(b.make<ReadOp>(words, wordOf(number)), b.sub(bitOf(number), 1));
    return b.add(b.make<ReadOp>(before, wordOf(number)), b.make<math::CtPopOp>(below).getResult());
  }

private:
  Value wordOf(Value number) const { return b.div(number, kBits); }
  Value bitOf(Value number) const { return b.shiftLeft(b.i32(1), b.rem(number, kBits)); }

  TileBuilder &b;
  Value words, before;
};

class Sorter {
public:
  Sorter(TileBuilder &b, AttentionOp op, const Listing &listing, const SortingArguments &in,
         Value list, const BitSet &fine)
      : b(b), listing(listing), in(in), list(list), pageSize(sizesOf(op.getK())[kRow]),
        heads(std::max<int64_t>(listing.list.heads, 1)), each(listing.list.block / listing.unit),
        token(findToken(b, in.qOffsets, b.dim(in.indices, kRow), b.div(list, heads))),
        sequence(b, op, in, token.rows), fine(fine) {}

  void sort();

private:
  /// An entry names `each` units of keys, and so stands for as many numbers.
  Value numberAt(Value index) const;
  void write(Value number, Value place) const;
  /// Sorts numbers from `first` on, behind `done` others. Gives those two for the next round.
  Values round(const BitSet &coarse, Value first, Value done) const;
  /// Each sorts the numbers from `begin` on, and counts them.
  Value sortInTwoLevels(const BitSet &coarse, Value begin) const;
  Value sortInOneLevel(Value begin) const;

  TileBuilder &b;
  const Listing &listing;
  const SortingArguments &in;
  Value list;
  int64_t pageSize, heads, each;
  Token token;
  Sequence sequence;
  const BitSet &fine;
  /// How many numbers the list has, and the end of those that its query can see.
  Value length, end;
};

Value Sorter::numberAt(Value index) const {
  Values at = {in.qOffsets ? b.i32(0) : token.rows.batch, b.rem(list, heads),
               b.add(token.rows.first, token.query), b.div(index, each)};
  Value entry = b.clamp(b.readIndex(in.indices, at), -1, kNoEntry);
  Value number = b.add(b.mul(entry, each), b.wide(b.rem(index, each)));
  return b.select(b.within(number, b.wide(end)), b.narrow(number), kNoEntry);
}

void Sorter::write(Value number, Value place) const {
  Value slot = listing.gathers() ? b.add(sequence.firstSlot, number) : number;
  if (in.lists.numbers)
    b.make<WriteOp>(slot, in.lists.numbers, Values{list, place});
  if (!in.lists.places)
    return;
  Value page = b.readIndex(in.pageTable, {token.rows.batch, b.div(slot, pageSize)});
  Value exists = b.within(page, b.wide(in.pages));
  b.make<FaultOp>(Fault::Page, token.rows.batch, b.bitAnd(b.ne(place, -1), b.eq(exists, 0)));
  b.make<WriteOp>(
      b.select(exists, b.add(b.mul(b.narrow(page), pageSize), b.rem(slot, pageSize)), -1),
      in.lists.places, Values{list, place});
}

Values Sorter::round(const BitSet &coarse, Value first, Value done) const {
  Value used = b.min(b.ceilDiv(b.sub(end, first), kBits * kBits), kWords);
  b.forSteps(b.max(used, b.min(length, kWords)), [&](Value word) {
    coarse.clear(word);
    fine.clear(word);
  });
  // A number's member of each level, or -1 if this round does not reach it.
  auto inCoarse = [&](Value number) {
    Value offset = b.sub(number, first);
    return b.select(b.within(offset, kRoundValues), b.div(offset, kBits), -1);
  };
  auto inFine = [&](Value number) {
    Value group = inCoarse(number), word = coarse.rankOf(group);
    return b.select(b.bitAnd(b.ne(group, -1), b.lt(word, kWords)),
                    b.add(b.mul(word, kBits), b.rem(b.sub(number, first), kBits)), -1);
  };
  b.forSteps(length, [&](Value index) { coarse.insert(inCoarse(numberAt(index))); });
  Value groups = coarse.count(used);
  b.forSteps(length, [&](Value index) { fine.insert(inFine(numberAt(index))); });
  Value found = fine.count(b.min(groups, kWords));
  b.forSteps(length, [&](Value index) {
    Value number = numberAt(index), member = inFine(number);
    write(number, b.select(b.ne(member, -1), b.add(done, fine.rankOf(member)), -1));
  });
  Value leavesSome = b.bitOr(b.gt(groups, kWords), b.gt(b.sub(end, first), kRoundValues));
  Value gap = b.scan(b.select(leavesSome, length, 0), [&](Value index) -> Values {
    Value number = numberAt(index);
    Value left = b.select(b.bitOr(b.ne(inFine(number), -1), b.lt(number, first)), kNoEntry, number);
    return {b.soFar(Combiner::Max, b.sub(kNoEntry, left))};
  })[0];
  return {b.sub(kNoEntry, gap), b.add(done, found)};
}

Value Sorter::sortInTwoLevels(const BitSet &coarse, Value begin) const {
  Value rounds = b.add(b.ceilDiv(b.sub(end, begin), kRoundValues), b.div(length, kWords));
  return b.stream(rounds, {begin, b.i32(0)}, [&](Value, ValueRange state) {
    return b.choose(
        b.lt(state[0], end), [&] { return round(coarse, state[0], state[1]); },
        [&] { return Values(state); });
  })[1];
}

Value Sorter::sortInOneLevel(Value begin) const {
  return b.stream(
      b.ceilDiv(b.sub(end, begin), kValues), b.i32(0), [&](Value turn, ValueRange done) {
        Value first = b.add(begin, b.mul(turn, kValues));
        Value used = b.min(b.ceilDiv(b.sub(end, first), kBits), kWords);
        auto memberOf = [&](Value number) {
          return b.select(b.within(b.sub(number, first), kValues), b.sub(number, first), -1);
        };
        b.forSteps(used, [&](Value word) { fine.clear(word); });
        b.forSteps(length, [&](Value index) { fine.insert(memberOf(numberAt(index))); });
        Value found = fine.count(used);
        b.forSteps(length, [&](Value index) {
          Value number = numberAt(index), member = memberOf(number);
          write(number, b.select(b.ne(member, -1), b.add(done[0], fine.rankOf(member)), -1));
        });
        return Values{b.add(done[0], found)};
      })[0];
}

void Sorter::sort() {
  auto [beginSlot, endSlot] = sequence.keysOf(b, token.query, b.add(token.query, 1));
  Value begin = b.named("begin", b.div(b.sub(beginSlot, sequence.firstSlot), listing.unit));
  end =
      b.named("end", b.select(b.lt(beginSlot, endSlot),
                              b.ceilDiv(b.sub(endSlot, sequence.firstSlot), listing.unit), begin));
  length = b.named("length", b.mul(b.dim(in.indices, kChannel), each));
  auto inOne = [&] { return Values{sortInOneLevel(begin)}; };
  auto inEither = [&] {
    BitSet coarse(b, "coarse");
    return b.choose(b.le(b.sub(end, begin), kValues), inOne,
                    [&] { return Values{sortInTwoLevels(coarse, begin)}; });
  };
  Value count = (listing.gathers() ? inEither() : inOne())[0];
  for (auto [field, word] :
       llvm::enumerate(Values{count, token.rows.batch, token.rows.first, token.rows.count}))
    b.make<WriteOp>(word, in.lists.headers, Values{list, b.i32(field)});
}

} // namespace

ArgumentList SortingArguments::list() {
  ArgumentList all = SequenceArguments::list();
  all.append({{"indices", &indices},
              {"q_offsets", &qOffsets},
              {"page_table", &pageTable},
              {"pages", &pages},
              {"headers", &lists.headers},
              {"numbers", &lists.numbers},
              {"places", &lists.places},
              {"count", &count}});
  for (Value &array : warmed)
    all.emplace_back("warmed", &array);
  return all;
}

void buildSorting(TileBuilder &b, AttentionOp op, const Listing &listing,
                  const SortingArguments &arguments) {
  b.forWork([&](Value item) {
    BitSet fine(b, "fine");
    auto sort = [&] { Sorter(b, op, listing, arguments, item, fine).sort(); };
    if (arguments.warmed.empty())
      return sort();
    b.when(b.lt(item, arguments.count), sort, [&] {
      buildWarming(b, problemOf(op), listing, arguments, b.sub(item, arguments.count));
    });
  });
}

} // namespace raddle
