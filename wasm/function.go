package wasm

import (
	"fmt"
	"slices"

	"github.com/sandbox/sandbox/provider"
)

const (
	// maxMeteredCopies is how many of a function's copies and fills burn fuel. The others call the check, which is slower,
	// but adds no branch: each of those costs the compiler about 20 KiB.
	maxMeteredCopies = 256
	// frameValues stands for the return address and the saved registers.
	frameValues = 16
)

// rewriteFunction returns a function's locals and body, with the checks added and the indexes moved.
func (r *rewriter) rewriteFunction(d *decoder) []byte {
	if r.fuel == nil { // the globals come before the code, so they have all been counted
		r.fuel = newFuelCode(r.guestGlobals)
	}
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
	path, copies := newPathMeter(), 0
	for len(d.rest) > 0 {
		if path.isDue() {
			body = append(body, r.fuel.tick...)
			path.paid()
		}
		start := d.rest
		op, operand := d.instruction()
		original := d.since(start)
		path.follow(d, op, original)
		if d.err != nil {
			break
		}
		if op == opBulk && movesBytes(operand) && copies < maxMeteredCopies {
			copies++
			body = append(body, r.fuel.aroundCopy(original)...)
			path.paid()
		} else {
			payment := r.paymentAfter(op, original)
			body = append(r.copyInstruction(d, body, op, operand, original), payment...)
			if payment != nil {
				path.paid()
			}
		}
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
	return slices.Concat(declarations, r.fuel.prologue(values), body)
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
	case opBulk:
		if operand == bulkTableGrow {
			r.growsTables = true
		}
		out = append(out, original...)
	default:
		out = append(out, original...)
	}
	return out
}

// paymentAfter returns the code, if any, that burns fuel or calls the check after the instruction original.
func (r *rewriter) paymentAfter(op byte, original []byte) []byte {
	switch {
	case op == opLoop && hasNoParameters(original[1]):
		return r.fuel.loopTick
	case op == opLoop:
		return r.fuel.tick
	case op == opBulk, op == opMemoryGrow:
		return []byte(callCheck)
	}
	return nil
}

// hasNoParameters reports whether a block's type, given its first byte, is empty or a single result. Those are the
// negative numbers of one byte. Any other is the index of a function type.
func hasNoParameters(blockType byte) bool { return blockType&0xc0 == 0x40 }

// movesBytes reports whether an opBulk instruction works on a range of memory, whose length is its last operand.
func movesBytes(operand uint64) bool {
	return operand == bulkMemoryInit || operand == bulkMemoryCopy || operand == bulkMemoryFill
}

// referenceGlobal returns the index of the global that is to hold a reference to a function.
func (r *rewriter) referenceGlobal(function uint64) uint64 {
	global, known := r.references[function]
	if !known {
		global = r.guestGlobals + addedGlobals + uint64(len(r.references))
		r.references[function] = global
		r.room -= globalCost
	}
	return global
}
