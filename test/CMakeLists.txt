add_subdirectory(unit)
if(RADDLE_BUILD_COMPILER)
  configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)
endif()

foreach(example call decoder)
  add_executable(${example}-example ${PROJECT_SOURCE_DIR}/examples/${example}.c)
  target_link_libraries(${example}-example raddle_runtime)
endforeach()
