// Every function of a library's header, as one that ends the process. The real ones override these.
#include "common/report.h"

#define FUNCTION(name) \
  extern "C" __attribute__((weak)) void name() { standin::die(#name, "not implemented"); }
#include FUNCTIONS
