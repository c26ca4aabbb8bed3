// `rtile.unpack` and `rtile.pack`, on buffers.
#pragma once

#include "Conversion/TileToCPU/Buffers.h"

namespace raddle::cpu {

void unpack(Emitter &b, tile::CodeFormat format, const Buffer &codes, const Buffer &to,
            const std::optional<Buffer> &scales = {}, const std::optional<Buffer> &zeros = {},
            int64_t run = 0, int64_t first = 0, bool dealt = false);
void pack(Emitter &b, tile::CodeFormat format, const Buffer &from, const Buffer &codes);

} // namespace raddle::cpu
