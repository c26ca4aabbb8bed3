// The host's side of rope and append_kv: their checks, and their one launch.
#include "Conversion/RaddleToTile/Caches/TokenKernel.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

static int64_t rankOf(Value view) { return cast<ViewType>(view.getType()).getRank(); }

/// An array of the graph, as a Move has it.
static Stored byToken(Host &b, Value original) {
  Stored array(b, original);
  return isRagged(original) ? array.permuted(b, {-1, 0, 1, 2}) : array.permuted(b, {0, 2, 1, 3});
}

/// Takes `cos`, `sin` and `positions`, and checks them against the moves that rotate.
static void addRope(Host &b, ValueRange rope, bool interleaved, TokenArguments &call) {
  call.cos = b.viewOf(rope[0]);
  call.sin = b.viewOf(rope[1]);
  call.positions = b.viewOf(rope[2]);
  if (rankOf(call.positions) == 1)
    call.positions = b.permute(call.positions, {-1, 0});
  call.interleaved = interleaved;
  b.requireSize(call.sin, 0, b.size(call.cos, 0), "sin has {} rows, but cos has {}");
  Value rows = b.size(call.positions, 0);
  for (const Move &move : call.moves) {
    if (!move.rotates)
      continue;
    b.requireSize(call.positions, 0, b.select(b.eq(rows, 1), rows, b.size(move.x.first(), 0)),
                  "positions has {} rows, but x has batch size {}");
    b.requireSize(call.positions, 1, b.size(move.x.first(), 1),
                  "positions has length {}, but x has {}");
  }
}

static void checkPlaces(Host &b, const Move &keys, const TokenArguments &call) {
  Value batch = b.size(keys.x.first(), 0), length = b.size(keys.x.first(), 1);
  if (call.slots && rankOf(call.slots) == 1)
    return b.requireSize(call.slots, 0, b.mul(batch, length),
                         "(C6) slots has {} entries, but k has {} tokens");
  if (call.slots) {
    b.requireSize(call.slots, 0, batch, "(C6) slots has {} rows, but k has batch size {}");
    return b.requireSize(call.slots, 1, length, "(C6) slots has length {}, but k has {}");
  }
  if (call.qOffsets)
    batch = b.sequencesOf(call.qOffsets, "(C5) q_offsets");
  b.requireSize(call.starts, 0, batch, "(C5) starts has {} entries, but k has batch size {}");
  if (call.table)
    b.requireSize(call.table, 0, batch, "(C5) page_table has {} rows, but k has batch size {}");
  else
    b.requireSize(keys.cache.first(), 0, batch, "(C5) k_cache has {} sequences, but k has {}");
}

static void launchMoves(Host &b, StringRef name, TokenArguments call) {
  Value items = b.i64(0);
  for (const Move &move : call.moves)
    items = b.add(items, countItems(b, move));
  b.launch(name, nullptr, items, call.list(),
           [&](TileBuilder &builder) { buildTokenMoves(builder, call); });
}

void lower(RopeOp op, Host &host) {
  TokenArguments call;
  call.moves.push_back(
      {byToken(host, op.getX()), byToken(host, op.getOut()).first(), {}, /*rotates=*/true});
  addRope(host, op.getOperands().drop_front(), op.getInterleaved(), call);
  launchMoves(host, "rope_kernel", call);
}

void lower(AppendOp op, Host &host) {
  TokenArguments call;
  call.starts = host.viewOf(op.getStarts());
  call.slots = host.viewOf(op.getSlots());
  call.table = host.viewOf(op.getPageTable());
  call.qOffsets = host.viewOf(op.getQOffsets());
  Move keys = {byToken(host, op.getK()), nullptr, byToken(host, op.getKCache()),
               !op.getRope().empty()};
  checkPlaces(host, keys, call);
  for (auto [x, rotated] : llvm::zip(op.getAlso(), op.getRotated())) {
    // Keys that are rotated in place must be read only once.
    if (x == op.getK() && !keys.out)
      keys.out = byToken(host, rotated).first();
    else
      call.moves.push_back(
          {byToken(host, x), byToken(host, rotated).first(), {}, /*rotates=*/true});
  }
  call.moves.push_back(keys);
  if (op.getV()) {
    Move values = {byToken(host, op.getV()), nullptr, byToken(host, op.getVCache())};
    host.requireSize(values.x.first(), 0, host.size(keys.x.first(), 0),
                     "(C2) v has batch size {}, but k has {}");
    host.requireSize(values.x.first(), 1, host.size(keys.x.first(), 1),
                     "(C2) v has length {}, but k has {}");
    host.requireSize(values.cache.first(), 0, host.size(keys.cache.first(), 0),
                     "(C2) v_cache has {} sequences or pages, but k_cache has {}");
    host.requireSize(values.cache.first(), 1, host.size(keys.cache.first(), 1),
                     "(C2) v_cache has {} slots in each, but k_cache has {}");
    call.moves.push_back(values);
  }
  if (keys.rotates)
    addRope(host, op.getRope(), op.getInterleaved(), call);
  launchMoves(host, "append_kernel", call);
}

} // namespace raddle
