// Replays a shape tape on ranges.
#pragma once

#include <memory>

#include "core/signature.h"

namespace opgraft {

using Tape = std::shared_ptr<const OpgraftTape>;

// Throws if the tape does not fit the op, or uses a step where some runtime could not follow.
void check_tape(const OpgraftOp& op, const OpgraftTape& tape, size_t num_inputs);

// The value of each step. A counted extent reads as its bound. Extents of `known_outputs` stand in
// for steps that the inputs leave open, as they do where TensorRT withholds a size input.
std::vector<Range> replay(const OpgraftTape& tape, const Operands& inputs, int32_t device,
                          const Operands& known_outputs = {});

// The output that holds the first extent of `output`, or -1 if the shape rule gives it.
int counter_of(const OpgraftTape& tape, int output);

}  // namespace opgraft
