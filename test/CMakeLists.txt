add_subdirectory(unit)
if(RADDLE_BUILD_COMPILER)
  configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)
endif()

add_executable(call-example ${PROJECT_SOURCE_DIR}/examples/call.c)
target_link_libraries(call-example raddle_runtime)
