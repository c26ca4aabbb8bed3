// The digests by which the runtime knows that a shared object is as raddle-compile wrote it.
//
// They take two fields of the ELF header that an x86-64 library leaves unused, and that `strip`
// keeps: `e_flags` holds the file's size, and `e_entry` two CRC-32s. One is of the whole file. The
// other is of the parts that get loaded, and still holds when `strip` has changed the size. A file
// whose `e_flags` is 0 has no seal: it is older, or its user linked it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <elf.h>
#include <string>
#include <string_view>

namespace raddle {

class Seal {
public:
  /// Continues a CRC-32. The compiler takes LLVM's, and the runtime zlib's.
  using Crc = uint32_t (*)(uint32_t soFar, std::string_view bytes);

  /// `file` must be at least as long as an ELF header.
  Seal(std::string_view file, Crc crc) : file(file), crc(crc) {
    std::memcpy(&header, file.data(), sizeof header);
  }

  std::string sealedFile() {
    header.e_flags = static_cast<uint32_t>(file.size());
    header.e_entry = uint64_t{wholeDigest()} << 32 | loadedDigest();
    return std::string(bytesOf(header)).append(file.substr(sizeof header));
  }

  bool isBroken() const {
    if (header.e_flags == 0)
      return false;
    return loadedDigest() != static_cast<uint32_t>(header.e_entry) ||
           (file.size() == header.e_flags && wholeDigest() != header.e_entry >> 32);
  }

private:
  static std::string_view bytesOf(const Elf64_Ehdr &header) {
    return {reinterpret_cast<const char *>(&header), sizeof header};
  }

  /// The bytes from `start` to `end` that the file has, past its header.
  std::string_view part(uint64_t start, uint64_t end) const {
    start = std::clamp<uint64_t>(start, sizeof header, file.size());
    return file.substr(start, std::max(start, end) - start);
  }

  uint32_t wholeDigest() const {
    Elf64_Ehdr counted = header;
    counted.e_entry = 0;
    return crc(crc(0, bytesOf(counted)), part(0, file.size()));
  }

  uint32_t loadedDigest() const {
    Elf64_Ehdr counted = header;
    counted.e_entry = counted.e_shoff = counted.e_shentsize = counted.e_shnum = counted.e_shstrndx =
        0;
    Elf64_Phdr segment;
    std::string_view segments =
        part(header.e_phoff, header.e_phoff + header.e_phnum * sizeof segment);
    uint32_t digest = crc(crc(0, bytesOf(counted)), segments);
    for (; segments.size() >= sizeof segment; segments.remove_prefix(sizeof segment)) {
      std::memcpy(&segment, segments.data(), sizeof segment);
      if (segment.p_type == PT_LOAD)
        digest = crc(digest, part(segment.p_offset, segment.p_offset + segment.p_filesz));
    }
    return digest;
  }

  std::string_view file;
  Crc crc;
  Elf64_Ehdr header;
};

} // namespace raddle
