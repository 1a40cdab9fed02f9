package wasm

import (
	"fmt"
	"slices"

	"github.com/sandbox/sandbox/provider"
)

const (
	// callCheck is the instruction that calls the host's check. Without such calls, wazero looks for cancellation,
	// and lets the host's garbage collector run, only at a loop.
	callCheck = "\x10\x00"
	// maxUnchecked is how much code may follow a call without a check. Each
	// frame of a deep recursion runs that much on the way back.
	maxUnchecked = 4 << 10

	// fullFuel is how many values the frames that are entered between two calls of the host's check may hold.
	// A value takes at most 16 bytes of stack.
	fullFuel = 4096
	// frameValues stands for the return address and the saved registers.
	frameValues = 16

	emptyBlockType = 0x40
)

// rewriteFunction returns a function's locals and body, with the checks added and the indexes moved.
func (r *rewriter) rewriteFunction(d *decoder) []byte {
	start := d.rest
	var locals uint64
	d.each(maxLocals, func() {
		locals += d.number()
		d.valueType()
	})
	r.allLocals += locals
	if locals > maxLocals || r.allLocals > maxAllLocals {
		d.fail(fmt.Errorf("%w: the module has more than %d locals in a function, or %d in all",
			provider.ErrLimit, maxLocals, maxAllLocals))
	}
	declarations := d.since(start)

	// values is an upper bound on what the function's frame holds. Most instructions make at most one value. Where
	// paths meet, and after a call, each variable may get a new one.
	variables := locals + r.guestGlobals + r.maxTypeValues
	values := frameValues + variables
	body := make([]byte, 0, len(d.rest)+len(d.rest)/8)
	for len(d.rest) > 0 {
		start := d.rest
		op, operand := d.instruction()
		body = r.copyInstruction(d, body, op, operand, d.since(start))
		values++
		switch op {
		case opBlock, opLoop, opIf:
			values += variables
		case opCall, opCallIndirect, opBulk:
			values += r.guestGlobals + r.maxTypeValues
		}
		if int64(len(body)) > r.room {
			d.fail(errTooLarge)
		}
	}
	return slices.Concat(declarations, r.prologue(values), body)
}

// copyInstruction appends to out the new form of the instruction that d has just read from original.
func (r *rewriter) copyInstruction(d *decoder, out []byte, op byte, operand uint64, original []byte) []byte {
	switch op {
	case opCall:
		out = appendInstruction(out, op, operand+addedImports)
	case opRefFunc:
		// wazero allocates each time that it runs ref.func, and keeps what it allocated until the command ends.
		out = appendInstruction(out, opGlobalGet, r.referenceGlobal(operand))
	case opGlobalGet, opGlobalSet:
		d.expect(operand < r.guestGlobals) // otherwise the guest could refill the fuel
		out = append(out, original...)
	default:
		out = append(out, original...)
	}
	if op == opBulk && operand == bulkTableGrow {
		r.growsTables = true
	}
	isCall := op == opCall || op == opCallIndirect
	if op == opBulk || isCall && len(d.rest) > maxUnchecked {
		out = append(out, callCheck...)
	}
	return out
}

// referenceGlobal returns the index of the global that is to hold a reference to a function.
func (r *rewriter) referenceGlobal(function uint64) uint64 {
	global, known := r.references[function]
	if !known {
		global = r.guestGlobals + 1 + uint64(len(r.references))
		r.references[function] = global
		r.room -= globalCost
	}
	return global
}

// prologue returns the code that begins a function whose frame holds up to that many values. It takes them from the
// fuel, and when that runs out it calls the host, which charges for the stack and looks for cancellation.
func (r *rewriter) prologue(values uint64) []byte {
	if values >= fullFuel {
		return []byte(callCheck)
	}
	fuel := r.guestGlobals
	getFuel := appendInstruction(nil, opGlobalGet, fuel)
	setFuel := appendInstruction(nil, opGlobalSet, fuel)
	return slices.Concat(
		getFuel, smallConstant(values), []byte{opI32Subtract}, setFuel,
		getFuel, smallConstant(0), []byte{opI32LessThan},
		[]byte{opIf, emptyBlockType}, []byte(callCheck), smallConstant(fullFuel), setFuel, []byte{opEnd},
	)
}

// smallConstant returns an i32.const for a number below 8,192, which fits in two bytes with its sign.
func smallConstant(n uint64) []byte {
	return []byte{opI32Const, byte(n&0x7f) | 0x80, byte(n >> 7)}
}
