package wasm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/provider"
)

const header = "\x00asm\x01\x00\x00\x00"

const (
	customSection = iota
	typeSection
	importSection
	functionSection
	tableSection
	memorySection
	globalSection
	exportSection
	startSection
	elementSection
	codeSection
	dataSection
	dataCountSection
)

const (
	maxItems        = 1 << 20
	maxParameters   = 1000
	maxTables       = 4
	maxTableEntries = 1 << 18
	maxLocals       = 50_000
	maxAllLocals    = 1 << 23

	// checkpoint is an empty loop. Only at a loop does wazero look for
	// cancellation, or let the host's garbage collector run.
	checkpoint = "\x03\x40\x0b"
	// maxUnchecked is how much code may follow a call without a checkpoint. Each
	// frame of a deep recursion runs that much on the way back.
	maxUnchecked = 4 << 10
)

// harden checks and rewrites a module so that wazero's limits hold for it: no
// length is a lie, tables have a maximum, and no code runs long unchecked.
func harden(module []byte) ([]byte, error) {
	if err := checkHeader(module); err != nil {
		return nil, err
	}
	out := append(make([]byte, 0, len(module)+len(module)/16), header...)
	for in := (&decoder{rest: module[len(header):]}); len(in.rest) > 0; {
		id := in.byte()
		section := in.block()
		if d := (&decoder{rest: section}); id != customSection {
			out = appendBlock(append(out, id), hardenSection(id, d))
			d.expect(len(d.rest) == 0)
			in.fail(d.err)
		}
		if in.err != nil {
			return nil, in.err
		}
	}
	return out, nil
}

func checkHeader(module []byte) error {
	switch {
	case !bytes.HasPrefix(module, []byte(header[:4])):
		return errors.New("it is not a WebAssembly module")
	case !bytes.HasPrefix(module, []byte(header)):
		return errors.New("it is a component or a newer module; build it for WASI preview 1")
	}
	return nil
}

func hardenSection(id byte, d *decoder) []byte {
	original := d.rest
	switch id {
	case tableSection:
		return rewriteEach(d, maxTables, boundTable)
	case codeSection:
		var allLocals uint64
		return rewriteEach(d, maxItems, func(d *decoder, out []byte) []byte {
			function := &decoder{rest: d.block()}
			out = appendBlock(out, hardenFunction(function, &allLocals))
			d.fail(function.err)
			return out
		})
	case startSection, dataCountSection:
		d.number()
	default:
		d.each(maxItems, func() { checkItem(id, d) })
	}
	return original
}

func checkItem(section byte, d *decoder) {
	switch section {
	case typeSection:
		d.expect(d.byte() == 0x60)
		d.each(maxParameters, d.valueType)
		d.each(maxParameters, d.valueType)
	case importSection:
		d.block()
		if name := d.block(); d.byte() != 0 {
			d.fail(fmt.Errorf("it imports %.60q, and only the functions of WASI preview 1 are provided", name))
		}
		d.number()
	case functionSection:
		d.number()
	case memorySection:
		d.limits()
	case globalSection:
		d.valueType()
		d.byte()
		d.expression()
	case exportSection:
		d.block()
		d.byte()
		d.number()
	case elementSection:
		checkElements(d)
	case dataSection:
		checkPlacement(d, d.number())
		d.block()
	default:
		d.fail(errMalformed)
	}
}

// checkPlacement reads where an active segment goes.
func checkPlacement(d *decoder, flags uint64) {
	const passive, indexed = 1, 2
	if flags&passive == 0 {
		if flags&indexed != 0 {
			d.number()
		}
		d.expression()
	}
}

func checkElements(d *decoder) {
	flags := d.number()
	d.expect(flags < 8)
	checkPlacement(d, flags)
	if flags&3 != 0 {
		kind := d.byte()
		d.expect(kind == 0 || kind == 0x6f || kind == 0x70)
	}
	if flags&4 == 0 {
		d.each(maxTableEntries, d.skipNumber)
	} else {
		d.each(maxTableEntries, d.expression)
	}
}

// boundTable is needed because tables live outside the memory limit.
func boundTable(d *decoder, out []byte) []byte {
	element := d.byte()
	d.expect(element == 0x6f || element == 0x70)
	least, most := d.limits()
	if least > maxTableEntries {
		d.fail(fmt.Errorf("%w: a table has more than %d entries", provider.ErrLimit, maxTableEntries))
	}
	return binary.AppendUvarint(binary.AppendUvarint(append(out, element, 1), least), min(most, maxTableEntries))
}

func hardenFunction(d *decoder, allLocals *uint64) []byte {
	var out []byte
	copied := d.rest
	addCheckpoint := func() {
		out = append(append(out, copied[:len(copied)-len(d.rest)]...), checkpoint...)
		copied = d.rest
	}
	var locals uint64
	d.each(maxLocals, func() {
		locals += d.number()
		d.valueType()
	})
	if *allLocals += locals; locals > maxLocals || *allLocals > maxAllLocals {
		d.fail(fmt.Errorf("%w: it has more than %d locals in a function, or %d in all", provider.ErrLimit, maxLocals, maxAllLocals))
	}
	addCheckpoint()
	for len(d.rest) > 0 {
		if kind := d.instruction(); kind == opBulk || kind == opCall && len(d.rest) > maxUnchecked {
			addCheckpoint()
		}
	}
	return append(out, copied...)
}

func rewriteEach(d *decoder, most uint64, rewrite func(*decoder, []byte) []byte) []byte {
	out := binary.AppendUvarint(nil, new(*d).number())
	d.each(most, func() { out = rewrite(d, out) })
	return out
}

func appendBlock(out, block []byte) []byte {
	return append(binary.AppendUvarint(out, uint64(len(block))), block...)
}
