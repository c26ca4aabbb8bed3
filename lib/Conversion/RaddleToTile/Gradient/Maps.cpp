#include "Conversion/RaddleToTile/Gradient/Maps.h"

#include "Conversion/RaddleToTile/Attention/BlockJudge.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::gradient {
namespace {

bool followsHead(AttentionGradOp op) {
  Formula mask = Formula::ofMask(op);
  return mask.uses(mask.rest, Formula::kH);
}

int64_t mapHeadsOf(AttentionGradOp op, const Cut &cut) {
  return followsHead(op) ? std::max<int64_t>(cut.byKeys() ? kvHeadsOf(op) : queryHeadsOf(op), 1)
                         : 1;
}

struct MapArguments : Arguments {
  ArgumentList list() {
    ArgumentList all = Arguments::list();
    all.append({{"blocks", &blocks}, {"query_blocks", &queryBlocks}, {"codes", &codes}});
    all.append(map.list());
    return all;
  }

  Value blocks, queryBlocks;
  /// Shaped like `turns`. Only the blocks that are met have one.
  Value codes;
  SweepMap map;
};

void buildCodes(TileBuilder &b, AttentionGradOp op, const Cut &cut, const MapArguments &in,
                bool slowly) {
  int64_t heads = mapHeadsOf(op, cut), together = cut.byKeys() && followsHead(op) ? foldOf(op) : 1;
  b.forWork([&](Value item) {
    Value each = slowly ? itemsPerRow(b, in.codes) : b.i32(1);
    Value first = b.takeCoordinate(item, each), row = item, head = b.takeCoordinate(item, heads);
    Block block = Block::read(b, in.blocks, item);
    Sequence sequence(b, op, in, block.rows);
    auto judge = [&](Value turn) {
      Value met = b.add(block.firstMet, b.add(first, b.mul(turn, each))),
            start = b.mul(met, cut.met);
      Span span = {};
      span.firstQuery = cut.byKeys() ? start : block.own;
      span.endQuery = b.min(b.add(span.firstQuery, cut.queries()), block.rows.count);
      Value key = cut.byKeys() ? block.own : b.add(firstCutOf(b, in, sequence), start);
      auto [begin, end] = sequence.keysOf(b, span.firstQuery, span.endQuery);
      begin = b.max(begin, key);
      end = b.min(end, b.add(key, cut.keys()));
      Value code = BlockJudge(b, sequence, span, in.maskTables)
                       .codeOf(b.mul(head, together), together, begin, end, slowly);
      b.make<WriteOp>(b.select(b.lt(begin, end), code, 0), in.codes, Values{row, met});
    };
    if (!slowly)
      return b.forSteps(block.mets, judge);
    b.stream(b.ceilDiv(b.max(b.sub(block.mets, first), 0), each), {}, [&](Value turn, ValueRange) {
      judge(turn);
      return Values();
    });
  });
}

void buildEntries(TileBuilder &b, AttentionGradOp op, const Cut &cut, const MapArguments &in) {
  b.forWork([&](Value row) {
    Block block = Block::read(b, in.blocks, b.div(row, mapHeadsOf(op, cut)));
    Value count = b.scan(block.mets, [&](Value i) -> Values {
      Value met = b.add(block.firstMet, cut.byKeys() ? b.sub(b.sub(block.mets, 1), i) : i);
      Value code = b.make<ReadOp>(in.codes, Values{row, met}), sees = b.bitAnd(code, kSees);
      Value before = b.prefix(Combiner::Sum, sees);
      b.make<WriteOp>(b.add(b.mul(met, kMapStep), b.div(code, 2)), in.map.entries,
                      Values{row, b.select(b.ne(sees, 0), b.add(before, kMapEntries), -1)});
      return {b.add(before, sees)};
    })[0];
    b.make<WriteOp>(count, in.map.entries, Values{row, b.i32(kMapCount)});
  });
}

void buildTurns(TileBuilder &b, AttentionGradOp op, const Cut &cut, const MapArguments &in) {
  b.forWork([&](Value item) {
    Value head = b.takeCoordinate(item, mapHeadsOf(op, cut));
    Block queries = Block::read(b, in.queryBlocks, item);
    Sequence sequence(b, op, in, queries.rows);
    Value column = b.div(queries.own, cut.met),
          first = b.add(firstKeyBlockOf(b, in, sequence, cut.own), queries.firstMet);
    b.forSteps(queries.mets, [&](Value i) {
      Value number = b.add(first, i);
      // Bad offsets can give a sequence's blocks to another.
      Value isOwn = b.eq(Block::read(b, in.blocks, number).rows.batch, queries.rows.batch);
      Values at = {b.select(isOwn, mapRowOf(b, op, cut, number, head), -1), column};
      Value sees = b.bitAnd(b.make<ReadOp>(in.codes, at), kSees);
      b.make<WriteOp>(b.prefix(Combiner::Sum, sees), in.map.turns, at);
    });
  });
}

} // namespace

Value mapRowOf(TileBuilder &b, AttentionGradOp op, const Cut &cut, Value block, Value head) {
  return followsHead(op) ? b.add(b.mul(block, mapHeadsOf(op, cut)), head) : block;
}

SweepMap buildMap(Call &call, const Cut &cut, Value blocks, Value queryBlocks) {
  AttentionGradOp op = call.op;
  Formula mask = Formula::ofMask(op);
  if (!mask.rest)
    return {};
  Host &host = call.host;
  const CallSizes<Value> &sizes = call.batch.sizes;
  auto rowsOf = [&](Value list) { return host.mul(host.size(list, 0), mapHeadsOf(op, cut)); };
  Value columns = host.ceilDiv(cut.byKeys() ? sizes.queries : sizes.capacity, cut.met);
  auto matrix = [&](StringRef name, Value width) {
    return call.scratch(name, {ShapedType::kDynamic, ShapedType::kDynamic}, host.getI32Type(),
                        {rowsOf(blocks), width});
  };
  MapArguments in;
  static_cast<SequenceArguments &>(in) = call.in;
  in.maskTables = call.in.maskTables;
  in.blocks = blocks;
  in.codes = matrix("codes", columns);
  auto launch = [&](StringRef name, Value items, auto build) {
    MapArguments own = in;
    host.launch(name, nullptr, items, own.list(), [&](TileBuilder &b) { build(b, op, cut, own); });
  };
  bool slowly = mask.lacksIntervalRules(mask.rest);
  launch("codes_kernel",
         slowly ? host.mul(rowsOf(blocks), host.wide(itemsPerRow(host, in.codes))) : rowsOf(blocks),
         [&](TileBuilder &b, auto &...rest) { buildCodes(b, rest..., slowly); });
  in.map.entries = matrix("map", host.add(columns, kMapEntries));
  launch("map_kernel", rowsOf(blocks), buildEntries);
  if (queryBlocks) {
    in.queryBlocks = queryBlocks;
    in.map.turns = matrix("turns", columns);
    launch("turns_kernel", rowsOf(queryBlocks), buildTurns);
  }
  return in.map;
}

} // namespace raddle::gradient
