# Flags and tools for every target. No build type defines NDEBUG: assertions stay on.
include(CheckLinkerFlag)

add_compile_options(-Wall -Wextra -Wno-unused-parameter -ffunction-sections -fdata-sections)
# The disk cache knows a compiler by its build ID.
add_link_options(LINKER:--gc-sections LINKER:--build-id=sha1)

check_linker_flag(CXX -fuse-ld=lld RADDLE_HAS_LLD)
if(RADDLE_HAS_LLD)
  add_link_options(-fuse-ld=lld)
endif()

find_program(RADDLE_CCACHE ccache)
if(RADDLE_CCACHE)
  # Without this sloppiness ccache skips every file that uses the precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
      ${RADDLE_CCACHE})
  add_compile_options("$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endif()

if(RADDLE_SANITIZE)
  add_compile_options(-fsanitize=${RADDLE_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${RADDLE_SANITIZE})
endif()
