// Fibres: stacks that take turns on one thread.
#pragma once

namespace standin::simt {

// A Fibre is the stack pointer of one that is not running.
using Fibre = void*;

// new_fibre readies stack number index to call body, which must not return.
Fibre new_fibre(int index, void (*body)());

extern "C" __attribute__((visibility("hidden"))) void standin_switch_fibre(Fibre* save, Fibre resume);

}  // namespace standin::simt
