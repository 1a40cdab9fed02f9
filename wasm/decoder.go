package wasm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/sandbox/sandbox/provider"
)

var errMalformed = errors.New("the module is cut short, malformed, or newer than WebAssembly 2.0")

// A decoder reads WebAssembly's binary format. After an error it yields zeros.
type decoder struct {
	rest []byte
	err  error
}

// fail records the first error, and ends the input. It ignores nil.
func (d *decoder) fail(err error) {
	if d.err == nil && err != nil {
		d.rest = nil
		d.err = err
	}
}

func (d *decoder) expect(wellFormed bool) {
	if !wellFormed {
		d.fail(errMalformed)
	}
}

// since returns what has been read since d.rest was start.
func (d *decoder) since(start []byte) []byte { return start[:len(start)-len(d.rest)] }

func (d *decoder) take(n uint64) []byte {
	d.expect(n <= uint64(len(d.rest)))
	if d.err != nil {
		return nil
	}
	taken := d.rest[:n]
	d.rest = d.rest[n:]
	return taken
}

func (d *decoder) byte() byte {
	if taken := d.take(1); len(taken) == 1 {
		return taken[0]
	}
	return 0
}

// number reads an unsigned LEB128 number of 32 bits.
func (d *decoder) number() uint64 {
	value, size := binary.Uvarint(d.rest)
	d.expect(size > 0 && size <= binary.MaxVarintLen32 && value <= math.MaxUint32)
	if d.err != nil {
		return 0
	}
	d.rest = d.rest[size:]
	return value
}

func (d *decoder) skipNumber() { d.number() }

// skipSigned skips a signed LEB128 number. It refuses a longer number than wazero would read, so that both
// agree on what follows.
func (d *decoder) skipSigned(maxBytes int) {
	for d.byte() >= 0x80 {
		maxBytes--
		d.expect(maxBytes > 0)
	}
}

// block reads a length, and that many bytes.
func (d *decoder) block() []byte { return d.take(d.number()) }

// each reads a vector of at most most items, and calls item to read each. It checks that the input has a byte
// for every item, since wazero allocates for the length that a vector claims before it looks for the items.
func (d *decoder) each(most uint64, item func()) {
	n := d.number()
	d.expect(n <= uint64(len(d.rest)))
	if n > most {
		d.fail(fmt.Errorf("%w: the module declares %d items where %d are allowed", provider.ErrLimit, n, most))
	}
	for ; n > 0 && d.err == nil; n-- {
		item()
	}
}

// valueType reads a reference, vector or number type.
func (d *decoder) valueType() {
	t := d.byte()
	d.expect(t == 0x6f || t == 0x70 || 0x7b <= t && t <= 0x7f)
}

// limits reads the minimum and maximum of a table or a memory.
func (d *decoder) limits() (least, most uint64) {
	hasMost := d.byte()
	d.expect(hasMost <= 1)
	least = d.number()
	most = math.MaxUint32
	if hasMost == 1 {
		most = d.number()
	}
	return least, most
}

// The opcodes that the rewriter looks for or writes.
const (
	opUnreachable   = 0x00
	opBlock         = 0x02
	opLoop          = 0x03
	opIf            = 0x04
	opElse          = 0x05
	opEnd           = 0x0b
	opBranch        = 0x0c
	opBranchIf      = 0x0d
	opBranchTable   = 0x0e
	opReturn        = 0x0f
	opCall          = 0x10
	opCallIndirect  = 0x11
	opGlobalGet     = 0x23
	opGlobalSet     = 0x24
	opMemoryGrow    = 0x40
	opI32Const      = 0x41
	opI32LessThan   = 0x48
	opI32Add        = 0x6a
	opI32Subtract   = 0x6b
	opI32ShiftRight = 0x76 // unsigned
	opRefFunc       = 0xd2
	// opBulk is the prefix of the instructions that work on a range of a memory or a table.
	opBulk = 0xfc

	bulkMemoryInit = 8
	bulkMemoryCopy = 10
	bulkMemoryFill = 11
	bulkTableGrow  = 15
)

// instruction reads one instruction. The operand is the function of opCall and opRefFunc, the global of
// opGlobalGet and opGlobalSet, and the second opcode of opBulk. A conversion that shares opBulk's prefix gives op 0.
func (d *decoder) instruction() (op byte, operand uint64) {
	op = d.byte()
	switch {
	case op == opEnd:
	case op == opCall:
		operand = d.number()
	case op == opCallIndirect:
		d.number()
		d.number()
	case op <= 0x01, op == 0x05, op == 0x0f, op == 0x1a, op == 0x1b, 0x45 <= op && op <= 0xc4, op == 0xd1:
	case op <= 0x04: // block, loop, if
		d.expect(len(d.rest) > 0 && d.rest[0] != 0x63 && d.rest[0] != 0x64)
		d.skipSigned(5)
	case op == 0x0c, op == 0x0d, 0x20 <= op && op <= 0x26, op == 0x3f, op == 0x40, op == opRefFunc:
		operand = d.number()
	case op == 0x0e: // br_table
		d.each(maxItems, d.skipNumber)
		d.number()
	case op == 0x1c: // select with a type
		d.each(1, d.valueType)
	case 0x28 <= op && op <= 0x3e: // loads and stores
		d.number()
		d.number()
	case op == 0x41:
		d.skipSigned(5)
	case op == 0x42:
		d.skipSigned(10)
	case op == 0x43:
		d.take(4)
	case op == 0x44:
		d.take(8)
	case op == 0xd0: // ref.null
		d.valueType()
	case op == opBulk:
		return d.bulkInstruction()
	case op == 0xfd:
		d.vectorInstruction()
	default:
		d.fail(errMalformed)
	}
	return op, operand
}

// bulkInstruction reads the rest of an instruction with the prefix opBulk.
func (d *decoder) bulkInstruction() (op byte, operand uint64) {
	operand = d.number()
	switch operand {
	case 0, 1, 2, 3, 4, 5, 6, 7: // conversions
		return 0, 0
	case 8, 10, 12, 14:
		d.number()
	default:
		d.expect(operand <= 17)
	}
	d.number()
	return opBulk, operand
}

// vectorInstruction skips the rest of a SIMD instruction.
func (d *decoder) vectorInstruction() {
	before := len(d.rest)
	op := d.number()
	d.expect(op < 0x100 && before-len(d.rest) == 1+int(op>>7))
	switch {
	case op <= 11, 84 <= op && op <= 93: // loads and stores
		d.number()
		d.number()
		if 84 <= op && op <= 91 {
			d.byte()
		}
	case op == 12, op == 13:
		d.take(16)
	case 21 <= op && op <= 34: // lanes
		d.byte()
	}
}
