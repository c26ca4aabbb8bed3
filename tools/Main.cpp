#include "Tools.h"

int main(int argc, char **argv) { return raddle::RADDLE_MAIN(argc, argv); }
