package wasm

// A pathMeter follows a function's instructions, and knows the most that can have run since fuel was last burnt.
// It follows branches, so a module gains nothing by jumping over the code that burns fuel, and an interpreter's
// large switch pays only for the case that it takes.
type pathMeter struct {
	// length is that of the longest unpaid path to the next instruction.
	length uint16
	// blocks has, for each open block, the longest unpaid path that jumps to its end. The function is the first.
	blocks []uint16
}

func newPathMeter() *pathMeter { return &pathMeter{blocks: []uint16{0}} }

// isDue reports whether fuel must be burnt before the next instruction.
func (p *pathMeter) isDue() bool { return p.length >= maxPath }

// paid notes that fuel is burnt at this point.
func (p *pathMeter) paid() { p.length = 0 }

// follow accounts for the instruction that d has just read from original.
func (p *pathMeter) follow(d *decoder, op byte, original []byte) {
	d.expect(len(p.blocks) > 0) // nothing may come after the function's end
	if d.err != nil {
		return
	}
	p.length++
	innermost := len(p.blocks) - 1
	operands := &decoder{rest: original[1:]}
	switch op {
	case opBlock, opLoop:
		p.blocks = append(p.blocks, 0)
	case opIf:
		p.blocks = append(p.blocks, p.length)
	case opElse:
		p.jump(operands, 0)
		p.length = p.blocks[innermost] // which is no less than it was at the if
	case opEnd:
		p.length = max(p.length, p.blocks[innermost])
		p.blocks = p.blocks[:innermost]
	case opBranchIf:
		p.jump(operands, operands.number())
	case opBranchTable:
		operands.each(maxItems, func() { p.jump(operands, operands.number()) })
		fallthrough // to the default target
	case opBranch:
		p.jump(operands, operands.number())
		p.length = 0 // no path goes on from here
	case opReturn, opUnreachable:
		p.length = 0
	}
	d.fail(operands.err)
}

// jump notes a branch to the block at that depth. A branch to a loop goes back to where fuel is burnt, so to count
// it at the loop's end errs on the safe side.
func (p *pathMeter) jump(d *decoder, depth uint64) {
	d.expect(depth < uint64(len(p.blocks)))
	if d.err == nil {
		target := &p.blocks[len(p.blocks)-1-int(depth)]
		*target = max(*target, p.length)
	}
}
