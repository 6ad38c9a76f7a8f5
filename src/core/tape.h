// Validates a shape tape (a shape rule recorded as integer operations) and evaluates it on ranges.
#pragma once

#include <memory>

#include "core/signature.h"

namespace opgraft {

using Tape = std::shared_ptr<const OpgraftTape>;

// Throws if the tape does not match the op's schema, or uses a step in a way that some runtime
// cannot express.
void check_tape(const OpgraftOp& op, const OpgraftTape& tape, size_t num_inputs);

// Returns the value of each step. A data-dependent extent evaluates to its upper bound. The extents
// of `known_outputs` supply the steps that the inputs do not determine, which is needed when
// TensorRT does not pass the values of a size input.
std::vector<Range> replay(const OpgraftTape& tape, const Operands& inputs, int32_t device,
                          const Operands& known_outputs = {});

// If the first extent of `output` depends on the data, returns the index of the output to which the
// kernel writes that extent. Otherwise returns -1.
int counter_of(const OpgraftTape& tape, int output);

}  // namespace opgraft
