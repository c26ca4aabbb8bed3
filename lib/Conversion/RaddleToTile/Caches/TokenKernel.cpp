#include "Conversion/RaddleToTile/Caches/TokenKernel.h"

#include "Conversion/RaddleToTile/Attention/Sequence.h"
#include "Conversion/RaddleToTile/Quantized/Writer.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

using Elements = TileBuilder::Elements;

int64_t staticSize(Value view, int64_t axis) {
  return cast<ViewType>(view.getType()).getShape()[axis];
}

int64_t headBlocks(const Move &move) {
  return llvm::divideCeilSigned(staticSize(move.x.first(), 2), kWarpRows);
}

/// A view, and the indices of a tile's first row in it.
struct Place {
  Value view;
  Values at;
};

/// Evenly spaced channels.
struct Channels {
  int64_t begin, count, step = 1;
};

class TokenKernel : TokenArguments {
public:
  TokenKernel(TileBuilder &builder, const TokenArguments &arguments)
      : TokenArguments(arguments), b(builder) {}

  void build();

private:
  void move(const Move &move, Value item);

  /// The page and the slot of the token. The page is -1 if nothing is to be written.
  std::pair<Value, Value> findSlot(const Move &move);
  /// The token's row of `cos` and `sin`, or -1.
  Value findPosition();
  void rotate(int64_t pairs);
  /// The way to a cache where either side is a view: by elements, in the order of the channels.
  void writeParts(const Move &move, const Values &to);
  Value rotatedAt(const Move &move, Value position, const Values &at);
  void copy(Channels channels);

  /// Runs `body` on each tile's worth of `count` columns.
  void forColumns(int64_t count, function_ref<void(Value first, int64_t width)> body);
  Place select(const Place &place, Channels channels, Value first);
  Value load(Channels channels, Value first, int64_t width);
  void store(Value tile, Channels channels, Value first);

  TileBuilder &b;
  /// The work item.
  Value token, batch, row;
  Place source;
  SmallVector<Place> sinks;
};

std::pair<Value, Value> TokenKernel::findSlot(const Move &move) {
  Value pages = b.wide(b.dim(move.cache.first(), 0)),
        pageSize = b.wide(b.dim(move.cache.first(), 1));
  Value slot, capacity, sequence;
  if (slots) {
    bool flat = cast<ViewType>(slots.getType()).getRank() == 1;
    slot = b.readIndex(slots, flat ? Values{token} : Values{batch, row});
    capacity = b.mul(pages, pageSize);
  } else {
    Rows own = {batch, b.i32(0), nullptr};
    if (qOffsets)
      own = findSequence(b, qOffsets, b.dim(move.x.first(), 1), [&](const Rows &rows) {
        return b.within(b.sub(row, rows.first), rows.count);
      });
    sequence = own.batch;
    Value index = b.sub(row, own.first);
    Value start = b.min(b.readIndex(starts, sequence), int64_t{1} << 62);
    slot = b.select(b.bitOr(b.lt(start, 0), b.lt(sequence, 0)), -1, b.add(start, b.wide(index)));
    capacity = table ? b.mul(pageSize, b.wide(b.dim(table, 1))) : pageSize;
  }
  b.make<FaultOp>(Fault::Slot, token, b.le(capacity, slot));
  Value writes = b.within(slot, capacity), page = b.div(slot, pageSize);
  if (table) {
    page = b.readIndex(table, {sequence, b.select(writes, b.narrow(page), -1)});
    b.make<FaultOp>(Fault::Page, sequence, b.bitAnd(writes, b.eq(b.within(page, pages), 0)));
    writes = b.bitAnd(writes, b.within(page, pages));
  }
  return {b.named("page", b.select(writes, slots || table ? b.narrow(page) : sequence, -1)),
          b.named("slot", b.narrow(b.rem(slot, pageSize)))};
}

void TokenKernel::forColumns(int64_t count, function_ref<void(Value, int64_t)> body) {
  int64_t width = count <= 32 ? 32 : 64;
  if (count > 0)
    b.stream(b.i32(llvm::divideCeilSigned(count, width)), {}, [&](Value step, ValueRange) {
      body(b.named("channel", b.mul(step, width)), width);
      return Values();
    });
}

Place TokenKernel::select(const Place &place, Channels channels, Value first) {
  Values at = place.at;
  at.push_back(first);
  auto [begin, count, step] = channels;
  return {b.slice(place.view, 3, b.i32(begin), b.i32(begin + count * step), step), at};
}

Value TokenKernel::load(Channels channels, Value first, int64_t width) {
  Place from = select(source, channels, first);
  return b.loadTile(from.view, from.at, kWarpRows, width);
}

void TokenKernel::store(Value tile, Channels channels, Value first) {
  for (const Place &sink : sinks) {
    Place to = select(sink, channels, first);
    b.storeTile(tile, to.view, to.at);
  }
}

Value TokenKernel::findPosition() {
  Value given = b.readIndex(positions, {b.select(b.eq(b.dim(positions, 0), 1), 0, batch), row});
  Value valid = b.within(given, b.wide(b.dim(cos, 0)));
  b.make<FaultOp>(Fault::Position, token, b.eq(valid, 0));
  return b.named("position", b.select(valid, b.narrow(given), -1));
}

void TokenKernel::rotate(int64_t pairs) {
  Value position = findPosition();
  Channels firsts = {0, pairs, interleaved ? 2 : 1},
           seconds = {interleaved ? 1 : pairs, pairs, firsts.step};
  forColumns(pairs, [&](Value first, int64_t width) {
    Values inputs = {load(firsts, first, width), load(seconds, first, width),
                     b.loadTile(cos, {position, first}, 1, width),
                     b.loadTile(sin, {position, first}, 1, width)};
    Type real = sumTypeOf(heldTile(inputs[0].getType()).getElementType());
    for (Value &input : inputs)
      input = b.convert(input, real);
    store(b.named("firsts",
                  b.map(inputs,
                        [&](Elements x) { return b.sub(b.mul(x[0], x[2]), b.mul(x[1], x[3])); })),
          firsts, first);
    store(b.named("seconds",
                  b.map(inputs,
                        [&](Elements x) { return b.add(b.mul(x[0], x[3]), b.mul(x[1], x[2])); })),
          seconds, first);
  });
}

void TokenKernel::copy(Channels channels) {
  forColumns(channels.count, [&](Value first, int64_t width) {
    store(load(channels, first, width), channels, first);
  });
}

Value TokenKernel::rotatedAt(const Move &move, Value position, const Values &at) {
  int64_t pairs = staticSize(cos, 1);
  Value channel = at.back();
  Value isFirst = interleaved ? b.eq(b.rem(channel, 2), 0) : b.lt(channel, pairs);
  Value pair = interleaved ? b.div(channel, 2) : b.select(isFirst, channel, b.sub(channel, pairs));
  Values beside = at;
  beside.back() =
      interleaved ? b.bitXor(channel, 1) : b.select(isFirst, b.add(channel, pairs), pair);
  Value own = move.x.valueAt(b, at), other = move.x.valueAt(b, beside);
  auto angle = [&](Value table) {
    return b.cast(b.make<ReadOp>(table, Values{position, pair}), own.getType());
  };
  Value kept = b.mul(own, angle(cos)), turned = b.mul(other, angle(sin));
  // It is rounded as the result of a rope of its own would be.
  Value rotated =
      b.cast(b.select(isFirst, b.sub(kept, turned), b.add(turned, kept)), move.x.element);
  return b.select(b.lt(channel, 2 * pairs), b.cast(rotated, own.getType()), own);
}

void TokenKernel::writeParts(const Move &move, const Values &to) {
  Value position = move.rotates ? findPosition() : nullptr;
  for (const Part &part : move.cache.parts)
    Writer(part).writeAll(b, to, nullptr, [&](Value first, int64_t columns) {
      Values at = source.at;
      at.push_back(first);
      if (!position)
        return move.x.loadValues(b, at, kWarpRows, columns);
      return b.mapPlaces(at, kWarpRows, columns,
                         [&](const Values &own) { return rotatedAt(move, position, own); });
    });
}

void TokenKernel::move(const Move &move, Value item) {
  int64_t blocks = std::max<int64_t>(headBlocks(move), 1);
  Value head = b.named("head", b.mul(b.rem(item, blocks), kWarpRows));
  token = b.named("token", b.div(item, blocks));
  batch = b.named("batch", b.div(token, b.dim(move.x.first(), 1)));
  row = b.named("row", b.rem(token, b.dim(move.x.first(), 1)));
  source = {move.x.first(), {batch, row, head}};
  sinks.clear();
  if (move.out)
    sinks.push_back({move.out, source.at});
  if (move.cache) {
    auto [page, slot] = findSlot(move);
    if (move.x.isPlain() && move.cache.isPlain())
      sinks.push_back({move.cache.first(), {page, slot, head}});
    else
      writeParts(move, {page, slot, head});
  }
  if (sinks.empty())
    return;
  int64_t pairs = move.rotates ? staticSize(cos, 1) : 0;
  if (move.rotates)
    rotate(pairs);
  copy({2 * pairs, staticSize(move.x.first(), 3) - 2 * pairs});
}

void TokenKernel::build() {
  b.forWork([&](Value item) {
    for (const Move &each : moves) {
      Value count = b.narrow(countItems(b, each));
      b.when(b.within(item, count), [&] { move(each, item); });
      item = b.sub(item, count);
    }
  });
}

} // namespace

ArgumentList TokenArguments::list() {
  ArgumentList all;
  for (Move &move : moves) {
    all.append(move.x.list("x"));
    all.emplace_back("out", &move.out);
    all.append(move.cache.list("cache"));
  }
  all.append({{"cos", &cos},
              {"sin", &sin},
              {"positions", &positions},
              {"starts", &starts},
              {"slots", &slots},
              {"page_table", &table},
              {"q_offsets", &qOffsets}});
  return all;
}

Value countItems(TileBuilder &b, const Move &move) {
  return b.mul(b.mul(b.wide(b.dim(move.x.first(), 0)), b.wide(b.dim(move.x.first(), 1))),
               headBlocks(move));
}

void buildTokenMoves(TileBuilder &b, const TokenArguments &arguments) {
  TokenKernel(b, arguments).build();
}

} // namespace raddle
