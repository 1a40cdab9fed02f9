package wasm

import "slices"

// While compiled code runs, nothing can cancel it, and Go's scheduler and collector have to wait for it. So hardened
// code burns fuel, a counter in a global that the module cannot name, and calls the host's check when that runs out.
// wazero's own setting for cancellation leaves compiled code on every turn of every loop, which costs several times
// what a small loop does.

const (
	// callCheck is the instruction that calls the host's check, which charges for the stack and ends a killed command.
	callCheck = "\x10\x00"

	// fullFuel is what may be burnt between two calls of the check. One unit pays for any one of these:
	//   - a value in the frame of a function that is entered, which takes at most 16 bytes of stack;
	//   - a turn of a loop, or any other path of up to maxPath instructions;
	//   - 1<<bulkShift bytes of memory that are copied or filled.
	// A frame also runs one such path when its callee returns, which the limit on the stack bounds.
	fullFuel  = 4096
	maxPath   = 512
	bulkShift = 10

	emptyBlockType = 0x40
)

// A fuelCode has the instructions that use one module's fuel.
type fuelCode struct {
	get, set []byte
	// tick burns one unit. loopTick does the same as the first thing in a loop that has no parameters.
	tick, loopTick []byte
	// beforeCopy keeps the length of a copy, and afterCopy burns for it.
	beforeCopy, afterCopy []byte
}

// newFuelCode returns the code for a module that has guestGlobals of its own. The addedGlobals follow those.
func newFuelCode(guestGlobals uint64) *fuelCode {
	fuel, length := guestGlobals, guestGlobals+1
	f := &fuelCode{get: appendInstruction(nil, opGlobalGet, fuel), set: appendInstruction(nil, opGlobalSet, fuel)}
	one := []byte{opI32Const, 1}
	f.tick = f.burn(one, nil)
	// Starting the turn again keeps the rare path from joining the usual one, which the compiler would slow down.
	f.loopTick = f.burn(one, []byte{opBranch, 1})

	getLength := appendInstruction(nil, opGlobalGet, length)
	f.beforeCopy = slices.Concat(appendInstruction(nil, opGlobalSet, length), getLength)
	units := slices.Concat(getLength, []byte{opI32Const, bulkShift, opI32ShiftRight}, one, []byte{opI32Add})
	f.afterCopy = f.burn(units, nil)
	return f
}

// burn returns code that takes the result of amount from the fuel. If that runs out, the code calls the check, fills
// the fuel up, and runs afterCheck.
func (f *fuelCode) burn(amount, afterCheck []byte) []byte {
	return slices.Concat(
		f.get, amount, []byte{opI32Subtract}, f.set,
		f.get, []byte{opI32Const, 0, opI32LessThan, opIf, emptyBlockType},
		[]byte(callCheck), smallConstant(fullFuel), f.set, afterCheck,
		[]byte{opEnd},
	)
}

// aroundCopy returns an instruction whose last operand is a number of bytes, with the code that burns for those.
func (f *fuelCode) aroundCopy(instruction []byte) []byte {
	return slices.Concat(f.beforeCopy, instruction, f.afterCopy)
}

// prologue returns the code that begins a function whose frame holds up to that many values.
func (f *fuelCode) prologue(values uint64) []byte {
	if values >= fullFuel {
		return []byte(callCheck)
	}
	return f.burn(smallConstant(values), nil)
}

// smallConstant returns an i32.const for a number below 8,192, which fits in two bytes with its sign.
func smallConstant(n uint64) []byte {
	return []byte{opI32Const, byte(n&0x7f) | 0x80, byte(n >> 7)}
}
