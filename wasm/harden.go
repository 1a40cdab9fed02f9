package wasm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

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

// sectionOrder is the order in which a module must have its sections.
var sectionOrder = []byte{
	typeSection, importSection, functionSection, tableSection, memorySection, globalSection, exportSection,
	startSection, elementSection, dataCountSection, codeSection, dataSection,
}

const (
	maxItems        = 1 << 20
	maxParameters   = 1000
	maxTables       = 4
	maxTableEntries = 1 << 18
	maxLocals       = 50_000
	maxAllLocals    = 1 << 23
)

// The bytes of the host's memory that wazero takes for each of these, rounded up.
const (
	// In every instance:
	commandCost    = 128 << 10 // its descriptors, and the stack that may be used between two checks
	importCost     = 64
	globalCost     = 192
	segmentCost    = 32
	referenceCost  = 96
	tableEntryCost = 8
	// Once, in the code through which the host could call a function of each type:
	typeCost      = 192
	typeValueCost = 32
)

const (
	// addedImports is how far every function's index moves, since the check is imported before them all.
	addedImports = 1
	// addedGlobals is how many globals a [fuelCode] needs: the fuel, and the length of a copy.
	addedGlobals = 2
	// startExport is the name under which a module's start function is exported. The host calls it, because the stack
	// of a call that wazero makes by itself cannot be watched.
	startExport = "sandbox_internal.start"

	// codeWeight is how many times as much memory as data it takes to compile code, at the least. It lets a module
	// that cannot fit be refused at once.
	codeWeight = 3

	typeI32     = 0x7f
	typeFuncRef = 0x70
	// kindFunction marks an import or an export as a function.
	kindFunction = 0
)

var errTooLarge = errors.New("the rewritten module is too large")

// A hardened module is one for which the sandbox's limits hold.
type hardened struct {
	binary []byte
	// instanceSize is the host's memory that each instance takes, besides its linear memory and its stack.
	instanceSize int64
	// entryCodeSize is the machine code that wazero makes for the module's types, and does not cache.
	entryCodeSize int64
}

// A vector is the items of a section.
type vector struct {
	count uint64
	items []byte
}

func (v *vector) add(item ...byte) {
	v.count++
	v.items = append(v.items, item...)
}

// A rewriter holds a module's sections while harden works on them.
type rewriter struct {
	hardened
	sections [dataCountSection + 1]*vector
	// room is how many more bytes the output may have.
	room int64

	// guestGlobals is how many globals the module has itself. The addedGlobals come next, then those of references.
	guestGlobals uint64
	fuel         *fuelCode
	// references gives, for each function that code takes a reference to, the global that holds the reference.
	references map[uint64]uint64
	// maxTypeValues is the greatest number of parameters and results that any type has.
	maxTypeValues uint64
	allLocals     uint64
	// tableHeadroom is how many entries the tables could gain.
	tableHeadroom uint64
	growsTables   bool
}

// harden checks and rewrites a module so that the sandbox's limits hold for it: every declared length is true,
// tables have a maximum, and neither the time nor the stack goes long unchecked. It returns errTooLarge if the
// result would pass maxBytes.
func harden(module []byte, maxBytes int64) (hardened, error) {
	if err := checkHeader(module); err != nil {
		return hardened{}, err
	}
	r := &rewriter{room: maxBytes, references: map[uint64]uint64{}}
	r.instanceSize = commandCost
	in := &decoder{rest: module[len(header):]}
	allowed := sectionOrder
	for len(in.rest) > 0 {
		id := in.byte()
		section := &decoder{rest: in.block()}
		if id == customSection || in.err != nil {
			continue
		}
		position := slices.Index(allowed, id)
		if position < 0 {
			return hardened{}, errMalformed
		}
		allowed = allowed[position+1:]
		r.readSection(id, section)
		section.expect(len(section.rest) == 0)
		in.fail(section.err)
	}
	if in.err != nil {
		return hardened{}, in.err
	}
	if r.growsTables {
		r.instanceSize += 2 * int64(r.tableHeadroom) * tableEntryCost // a table grows by being copied
	}
	r.addCheck()
	r.binary = r.assemble()
	return r.hardened, nil
}

// checkHeader refuses anything but a core module of version 1.
func checkHeader(module []byte) error {
	switch {
	case !bytes.HasPrefix(module, []byte(header[:4])):
		return errors.New("the file is not a WebAssembly module")
	case !bytes.HasPrefix(module, []byte(header)):
		return errors.New("the file is a component or a newer module; build it for WASI preview 1")
	}
	return nil
}

// section returns the section with that id, which it adds if the module has none.
func (r *rewriter) section(id byte) *vector {
	if r.sections[id] == nil {
		r.sections[id] = new(vector)
	}
	return r.sections[id]
}

// readSection reads one section from d, and stores its new form in r.sections.
func (r *rewriter) readSection(id byte, d *decoder) {
	size := int64(len(d.rest))
	if id == codeSection {
		size *= codeWeight
	}
	if size > r.room {
		d.fail(errTooLarge)
		return
	}
	switch id {
	case startSection:
		export := append(appendBlock(nil, []byte(startExport)), kindFunction)
		r.section(exportSection).add(copyFunctionIndex(d, export)...)
		return
	case dataCountSection:
		r.section(id).count = d.number() // the section is a count with no items
		return
	}
	most := uint64(maxItems)
	if id == tableSection {
		most = maxTables
	}
	out := r.section(id)
	out.items = make([]byte, 0, len(d.rest)+len(d.rest)/8)
	d.each(most, func() {
		before := len(out.items)
		out.items = r.copyItem(id, d, out.items)
		out.count++
		r.room -= int64(len(out.items) - before)
		if r.room < 0 {
			d.fail(errTooLarge)
		}
	})
}

// copyItem reads one item of a section, and appends its new form to out.
func (r *rewriter) copyItem(section byte, d *decoder, out []byte) []byte {
	start := d.rest
	switch section {
	case typeSection:
		r.checkType(d)
	case importSection:
		r.checkImport(d)
	case functionSection:
		d.number()
	case tableSection:
		return r.copyTable(d, out)
	case memorySection:
		d.limits()
	case globalSection:
		r.guestGlobals++
		r.instanceSize += globalCost
		d.valueType()
		d.byte()
		return copyExpression(d, append(out, d.since(start)...))
	case exportSection:
		d.block()
		if d.byte() == kindFunction {
			return copyFunctionIndex(d, append(out, d.since(start)...))
		}
		d.number()
	case elementSection:
		return r.copyElements(d, out)
	case codeSection:
		function := &decoder{rest: d.block()}
		out = appendBlock(out, r.rewriteFunction(function))
		d.fail(function.err)
		return out
	case dataSection:
		r.instanceSize += segmentCost
		_, out = copyPlacement(d, out)
		return appendBlock(out, d.block())
	}
	return append(out, d.since(start)...)
}

// checkType reads a function type, and counts what the type costs.
func (r *rewriter) checkType(d *decoder) {
	var values uint64
	countValue := func() {
		d.valueType()
		values++
	}
	d.expect(d.byte() == 0x60)
	d.each(maxParameters, countValue)
	d.each(maxParameters, countValue)
	r.maxTypeValues = max(r.maxTypeValues, values)
	r.entryCodeSize += typeCost + int64(values)*typeValueCost
}

// checkImport reads an import, which must be a function.
func (r *rewriter) checkImport(d *decoder) {
	r.instanceSize += importCost
	d.block()
	name := d.block()
	if d.byte() != kindFunction {
		d.fail(fmt.Errorf("the module imports %.60q, and only the functions of WASI preview 1 are provided", name))
	}
	d.number()
}

// copyTable gives a table a maximum, so that the most it can take is known before a command starts.
func (r *rewriter) copyTable(d *decoder, out []byte) []byte {
	element := d.byte()
	d.expect(element == 0x6f || element == typeFuncRef)
	least, most := d.limits()
	if least > maxTableEntries {
		d.fail(fmt.Errorf("%w: a table has more than %d entries", provider.ErrLimit, maxTableEntries))
	}
	most = min(most, maxTableEntries)
	r.instanceSize += int64(least) * tableEntryCost
	r.tableHeadroom += max(most, least) - least
	return binary.AppendUvarint(binary.AppendUvarint(append(out, element, 1), least), most)
}

// copyElements copies an element segment, with its function indexes moved.
func (r *rewriter) copyElements(d *decoder, out []byte) []byte {
	const hasKind, hasExpressions = 3, 4
	flags, out := copyPlacement(d, out)
	d.expect(flags < 8)
	if flags&hasKind != 0 {
		kind := d.byte()
		d.expect(kind == 0 || kind == 0x6f || kind == typeFuncRef)
		out = append(out, kind)
	}
	copyElement := copyFunctionIndex
	if flags&hasExpressions != 0 {
		copyElement = copyExpression
	}
	var elements vector
	d.each(maxTableEntries, func() {
		elements.items = copyElement(d, elements.items)
		elements.count++
	})
	r.instanceSize += segmentCost + int64(elements.count)*referenceCost
	return append(binary.AppendUvarint(out, elements.count), elements.items...)
}

// copyPlacement copies a segment's flags and, if the segment is active, where it goes.
func copyPlacement(d *decoder, out []byte) (flags uint64, _ []byte) {
	const passive, indexed = 1, 2
	flags = d.number()
	out = binary.AppendUvarint(out, flags)
	if flags&passive != 0 {
		return flags, out
	}
	if flags&indexed != 0 {
		out = binary.AppendUvarint(out, d.number())
	}
	return flags, copyExpression(d, out)
}

// copyExpression copies a constant expression.
func copyExpression(d *decoder, out []byte) []byte {
	for d.err == nil {
		start := d.rest
		switch op, operand := d.instruction(); op {
		case opEnd:
			return append(out, op)
		case opRefFunc:
			out = appendInstruction(out, op, operand+addedImports)
		default:
			out = append(out, d.since(start)...)
		}
	}
	return out
}

// copyFunctionIndex copies a function's index, moved by addedImports.
func copyFunctionIndex(d *decoder, out []byte) []byte {
	return binary.AppendUvarint(out, d.number()+addedImports)
}

// addCheck adds the import and the globals that rewriteFunction's code refers to.
func (r *rewriter) addCheck() {
	types := r.section(typeSection)
	check := appendBlock(appendBlock(nil, []byte(checkModule)), []byte(checkFunction))
	check = binary.AppendUvarint(append(check, kindFunction), types.count)
	types.add(0x60, 0, 0) // no parameters and no results

	imports := r.section(importSection)
	imports.items = append(check, imports.items...)
	imports.count += addedImports

	const immutable, mutable = 0, 1
	globals := r.section(globalSection)
	for range addedGlobals {
		globals.add(typeI32, mutable, opI32Const, 0, opEnd)
	}
	functions := make([]uint64, len(r.references))
	for function, global := range r.references {
		functions[global-globals.count] = function
	}
	for _, function := range functions {
		global := appendInstruction([]byte{typeFuncRef, immutable}, opRefFunc, function+addedImports)
		globals.add(append(global, opEnd)...)
		r.instanceSize += globalCost
	}
}

// assemble encodes the sections as a module.
func (r *rewriter) assemble() []byte {
	parts := [][]byte{[]byte(header)}
	for _, id := range sectionOrder {
		section := r.sections[id]
		if section == nil {
			continue
		}
		count := binary.AppendUvarint(nil, section.count)
		size := binary.AppendUvarint([]byte{id}, uint64(len(count)+len(section.items)))
		parts = append(parts, size, count, section.items)
	}
	return slices.Concat(parts...)
}

func appendBlock(out, block []byte) []byte {
	return append(binary.AppendUvarint(out, uint64(len(block))), block...)
}

func appendInstruction(out []byte, op byte, operand uint64) []byte {
	return binary.AppendUvarint(append(out, op), operand)
}
