package wasm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
)

const (
	header = "\x00asm\x01\x00\x00\x00"

	customSection    = 0
	tableSection     = 4
	startSection     = 8
	codeSection      = 10
	dataCountSection = 12

	maxTables       = 8
	maxTableEntries = 1 << 20
	maxLocals       = 50_000

	opCall         = 0x10
	opCallIndirect = 0x11
	emptyLoop      = "\x03\x40\x0b"
)

var errMalformed = errors.New("it is cut short or malformed")

// harden rewrites a module so that wazero's limits hold for it. Tables, which
// live outside the memory limit, get a maximum. And since wazero looks for
// cancellation only in loops, each function that may call another starts with
// an empty one; otherwise recursion could run, and stall the host's garbage
// collector, for ever.
func harden(module []byte) ([]byte, error) {
	if err := checkHeader(module); err != nil {
		return nil, err
	}
	out := append(make([]byte, 0, len(module)+len(module)/32), header...)
	for in := (&decoder{rest: module[len(header):]}); len(in.rest) > 0; {
		id := in.byte()
		section := in.block()
		if in.err != nil {
			return nil, in.err
		}
		d := &decoder{rest: section}
		switch id {
		case customSection:
			continue
		case tableSection:
			section = d.rewriteEach(maxTables, boundTable)
		case codeSection:
			section = d.rewriteEach(math.MaxUint32, makeInterruptible)
		case startSection, dataCountSection:
		default:
			d.count(math.MaxUint32) // wazero would allocate for it before it found the lie
		}
		if d.err != nil {
			return nil, d.err
		}
		out = appendBlock(append(out, id), section)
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

func boundTable(d *decoder, out []byte) []byte {
	element, hasMax, least := d.byte(), d.byte(), d.number()
	most := uint64(maxTableEntries)
	if hasMax == 1 {
		most = min(most, d.number())
	}
	const funcRef, externRef = 0x70, 0x6f
	if element != funcRef && element != externRef || hasMax > 1 {
		d.fail(errMalformed)
	}
	if least > maxTableEntries {
		d.fail(fmt.Errorf("a table has more than %d entries", maxTableEntries))
	}
	return binary.AppendUvarint(binary.AppendUvarint(append(out, element, 1), least), most)
}

func makeInterruptible(d *decoder, out []byte) []byte {
	function := d.block()
	body := &decoder{rest: function}
	var locals uint64
	for range body.count(maxLocals) {
		locals += body.number()
		if valueType := body.byte(); valueType < 0x6f || valueType > 0x7f {
			body.fail(errMalformed) // a longer type would put the loop in the wrong place
		}
	}
	if locals > maxLocals {
		body.fail(fmt.Errorf("a function has more than %d locals", maxLocals))
	}
	d.fail(body.err)
	// These bytes may be operands, and then the loop is only needless.
	if bytes.IndexByte(body.rest, opCall) < 0 && bytes.IndexByte(body.rest, opCallIndirect) < 0 {
		return appendBlock(out, function)
	}
	return appendBlock(out, function[:len(function)-len(body.rest)], []byte(emptyLoop), body.rest)
}

func appendBlock(out []byte, parts ...[]byte) []byte {
	block := bytes.Join(parts, nil)
	return append(binary.AppendUvarint(out, uint64(len(block))), block...)
}

// A decoder reads WebAssembly's binary format. After an error it yields zeros.
type decoder struct {
	rest []byte
	err  error
}

func (d *decoder) fail(err error) {
	if d.err == nil && err != nil {
		d.rest, d.err = nil, err
	}
}

func (d *decoder) take(n uint64) []byte {
	if n > uint64(len(d.rest)) {
		d.fail(errMalformed)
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

func (d *decoder) number() uint64 {
	value, size := binary.Uvarint(d.rest)
	if size <= 0 || value > math.MaxUint32 {
		d.fail(errMalformed)
		return 0
	}
	d.rest = d.rest[size:]
	return value
}

func (d *decoder) block() []byte { return d.take(d.number()) }

// count reads the length of a vector, whose items take at least a byte each.
func (d *decoder) count(most uint64) uint64 {
	n := d.number()
	if n > uint64(len(d.rest)) {
		d.fail(errMalformed)
	} else if n > most {
		d.fail(fmt.Errorf("it declares %d items where %d are allowed", n, most))
	}
	if d.err != nil {
		return 0
	}
	return n
}

func (d *decoder) rewriteEach(most uint64, rewrite func(*decoder, []byte) []byte) []byte {
	n := d.count(most)
	out := binary.AppendUvarint(nil, n)
	for ; n > 0 && d.err == nil; n-- {
		out = rewrite(d, out)
	}
	if len(d.rest) > 0 {
		d.fail(errMalformed)
	}
	return out
}
