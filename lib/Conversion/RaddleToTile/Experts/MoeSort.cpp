// The sort of tokens' choices by expert. It counts and never races, so it needs no atomics.
//
// An entry's rank is the number of smaller keys, and so is an expert's offset. That is all the work
// for a few entries. More are ranked within chunks, and two further kernels shift each expert's
// run of each chunk to its place.
#include "Conversion/RaddleToTile/Host.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

using Elements = TileBuilder::Elements;

/// Ranking costs the square of a chunk, and a second chunk costs two more launches.
constexpr int64_t kMostUnchunked = 1024, kChunk = 256;
constexpr int64_t kKeysInStep = 128, kEntriesInItem = 32;

class Sort {
public:
  Sort(Host &host, MoeSortOp op)
      : host(host), top(op.getIds().getType().getDimSize(1)),
        experts(op.getOffsets().getType().getDimSize(0) - 1),
        results{host.viewOf(op.getIds()), host.viewOf(op.getOffsets()), host.viewOf(op.getTokens()),
                host.viewOf(op.getChoices()), host.viewOf(op.getPlaces())},
        progress(host.progress.lookup(op)) {}

  void launch();

private:
  struct Arrays {
    ArgumentList list() {
      return {{"ids", &ids},
              {"offsets", &offsets},
              {"tokens", &tokens},
              {"choices", &choices},
              {"places", &places}};
    }
    Value ids, offsets, tokens, choices, places;
  };

  /// `experts` for an entry that names none.
  Value expertOf(TileBuilder &b, Value ids, Value entry) const;
  void place(TileBuilder &b, const Arrays &arrays, Value entry, Value row) const;

  void rank(Value chunk, Value chunks, Value ranks, Value starts);
  void findShifts(Value starts, Value shifts);
  void shift(Value ranks, Value shifts);

  Host &host;
  int64_t top, experts;
  Arrays results;
  Host::Progress progress;
};

Value Sort::expertOf(TileBuilder &b, Value ids, Value entry) const {
  Value id = b.make<ReadOp>(ids, Values{b.div(entry, top), b.rem(entry, top)});
  return b.narrow(b.select(b.within(id, experts), id, experts));
}

void Sort::place(TileBuilder &b, const Arrays &arrays, Value entry, Value row) const {
  Value token = b.div(entry, top), choice = b.rem(entry, top);
  b.make<WriteOp>(token, arrays.tokens, row);
  b.make<WriteOp>(choice, arrays.choices, row);
  b.make<WriteOp>(b.select(b.lt(expertOf(b, arrays.ids, entry), experts), row, -1), arrays.places,
                  Values{choice, token});
}

/// A chunk's queries are its entries, then the first key that each expert could have. The last two
/// of those are for the entries without an expert, and for the chunk's end.
void Sort::rank(Value chunk, Value chunks, Value ranks, Value starts) {
  Arrays arrays = results;
  auto blocksOf = [&](TileBuilder &b) { return b.ceilDiv(b.add(chunk, experts + 2), kWarpRows); };
  Value items = host.mul(chunks, host.wide(blocksOf(host)));
  ArgumentList arguments = arrays.list();
  arguments.append({{"chunk", &chunk}, {"ranks", &ranks}, {"starts", &starts}});
  arguments.append({{"counts", &progress.counts},
                    {"first_queue", &progress.firstQueue},
                    {"second_queue", &progress.secondQueue}});
  host.launch("rank_kernel", nullptr, items, arguments, [&](TileBuilder &b) {
    b.forWork([&](Value item) {
      Value number = b.named("number", b.div(item, blocksOf(b))), first = b.mul(number, chunk);
      Value entries = b.dim(arrays.tokens, 0), size = b.min(b.sub(entries, first), chunk);
      auto keyOf = [&](Value i, Value otherwise) {
        Value key = b.add(b.mul(expertOf(b, arrays.ids, b.add(first, i)), kMostUnchunked), i);
        return b.select(b.lt(i, size), key, otherwise);
      };
      Value numbers = b.iota(kWarpRows, 1, b.mul(b.rem(item, blocksOf(b)), kWarpRows));
      Value queries = b.map(numbers, [&](Elements i) {
        return keyOf(i[0], b.mul(b.sub(i[0], chunk), kMostUnchunked));
      });
      auto count = [&](Value step, ValueRange counts) -> Values {
        // In a map of rows' and columns' numbers, a GPU's lanes share the work on each key.
        Value smaller = b.map(
            {queries, numbers, b.iota(1, kKeysInStep, b.mul(step, kKeysInStep))}, [&](Elements x) {
              return b.select(b.lt(keyOf(x[2], b.i32(INT32_MAX)), x[0]), b.f32(1), 0.0);
            });
        return {b.reduce(Combiner::Sum, smaller, kPartialColumns, counts[0])};
      };
      Value counts =
          b.stream(b.ceilDiv(size, kKeysInStep), b.splat(kWarpRows, kPartialColumns, 0), count)[0];
      // An index of -1, or past an array's end, writes nothing.
      Value alone = b.le(entries, chunk);
      b.map({numbers, b.reduce(Combiner::Sum, counts, 1)}, [&](Elements x) {
        Value rank = b.make<arith::FPToSIOp>(b.getI32Type(), x[1]);
        Value isEntry = b.lt(x[0], size), expert = b.sub(x[0], chunk),
              placed = b.bitAnd(isEntry, alone);
        b.make<WriteOp>(rank, ranks, b.select(isEntry, b.add(first, x[0]), -1));
        b.make<WriteOp>(rank, starts, Values{expert, number});
        b.make<WriteOp>(rank, arrays.offsets, b.select(alone, expert, -1));
        if (progress.counts) {
          Value once = b.select(b.eq(number, 0), expert, -1);
          b.make<WriteOp>(b.i32(0), progress.counts, once);
          // All of the launch's items exist.
          for (Value queue : {progress.firstQueue, progress.secondQueue})
            b.make<WriteOp>(b.select(b.eq(expert, 1), 0, b.i32(INT32_MAX)), queue, once);
        }
        place(b, arrays, b.select(placed, x[0], entries), b.select(placed, rank, -1));
        return rank;
      });
    });
  });
}

void Sort::findShifts(Value starts, Value shifts) {
  Value offsets = results.offsets;
  host.launch(
      "shift_kernel", nullptr, host.i64(experts + 1),
      {{"starts", &starts}, {"shifts", &shifts}, {"offsets", &offsets}}, [&](TileBuilder &b) {
        b.forWork([&](Value expert) {
          auto start = [&](Value e, Value chunk) -> Value {
            return b.make<ReadOp>(starts, Values{e, chunk});
          };
          Value offset = b.scan(b.dim(starts, 1), [&](Value chunk) -> Values {
            Value own = start(expert, chunk);
            Value before = b.prefix(Combiner::Sum, b.sub(start(b.add(expert, 1), chunk), own));
            b.make<WriteOp>(b.sub(before, own), shifts, Values{expert, chunk});
            return {b.soFar(Combiner::Sum, own)};
          })[0];
          b.make<WriteOp>(offset, offsets, expert);
        });
      });
}

void Sort::shift(Value ranks, Value shifts) {
  Arrays arrays = results;
  ArgumentList arguments = arrays.list();
  arguments.append({{"ranks", &ranks}, {"shifts", &shifts}});
  Value items = host.ceilDiv(host.size(ranks, 0), kEntriesInItem);
  host.launch("place_kernel", nullptr, items, arguments, [&](TileBuilder &b) {
    b.forWork([&](Value item) {
      Value first = b.mul(item, kEntriesInItem);
      b.forSteps(b.min(b.sub(b.dim(ranks, 0), first), kEntriesInItem), [&](Value step) {
        Value entry = b.add(first, step), expert = expertOf(b, arrays.ids, entry);
        Value row =
            b.add(b.make<ReadOp>(ranks, entry), b.make<ReadOp>(arrays.offsets, expert).getValue());
        Value shift = b.make<ReadOp>(shifts, Values{expert, b.div(entry, kChunk)});
        place(b, arrays, entry, b.add(row, shift));
      });
    });
  });
}

void Sort::launch() {
  Type word = host.getI32Type();
  Value entries = host.size(results.tokens, 0), chunked = host.gt(entries, kMostUnchunked);
  Value chunks = host.select(chunked, host.ceilDiv(entries, kChunk), 1);
  Value ranks = host.scratch("ranks", ShapedType::kDynamic, word, {entries});
  Value starts = host.scratch("starts", {experts + 2, ShapedType::kDynamic}, word, {chunks});
  rank(host.narrow(host.select(chunked, kChunk, entries)), chunks, ranks, starts);
  host.when(chunked, [&] {
    Value shifts = host.scratch("shifts", {experts + 1, ShapedType::kDynamic}, word, {chunks});
    findShifts(starts, shifts);
    shift(ranks, shifts);
  });
}

} // namespace

void lower(MoeSortOp op, Host &host) { Sort(host, op).launch(); }

} // namespace raddle
