// The three tools, as functions. The Python package has them all beside its compiler, so none
// registers its flags until it runs. A process runs one of them, once.
#pragma once

namespace raddle {

int compileMain(int argc, char **argv);
int optMain(int argc, char **argv);
int runMain(int argc, char **argv);

} // namespace raddle
