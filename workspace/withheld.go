package workspace

import (
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
)

// ErrWithheld is a file of [Gate.Withheld]. It matches [ErrRefused].
var ErrWithheld = refuse("the file holds a secret")

// addWithheld lists as refused each of [Gate.Withheld] that would have been a change.
func (c *Changes) addWithheld(forest merkle.Forest) error {
	if len(c.gate.Withheld) == 0 {
		return nil
	}
	scanner := catalog.NewScanner(c.gate.Secrets)
	byPath := map[string]*change{}
	for _, ch := range c.list {
		byPath[ch.Path] = ch
	}
	for _, name := range c.gate.Withheld {
		op, isChange, err := c.opOfWriting(forest, name)
		if err != nil {
			return err
		}
		if !isChange {
			continue
		}
		// The file is listed already, as removed, if the guest replaced its directory.
		masked := scanner.Mask(name)
		ch := byPath[masked]
		if ch == nil {
			ch = &change{File: File{Path: masked}}
			c.list = append(c.list, ch)
			byPath[masked] = ch
		}
		ch.Op = op
		ch.Refused = ErrWithheld
		ch.fixedRefusal = ErrWithheld
	}
	slices.SortStableFunc(c.list, func(a, b *change) int { return strings.Compare(a.Path, b.Path) })
	return nil
}

// opOfWriting returns the kind of change that writing a file at name would be, by the rules of [differ.entry].
func (c *Changes) opOfWriting(forest merkle.Forest, name string) (op Op, isChange bool, err error) {
	parts := strings.Split(name, "/")
	if parts[0] == gitName {
		return "", false, nil
	}
	var in ignores
	dir := "."
	old := c.base
	for i, part := range parts {
		siblings, err := forest.Children(old)
		if err != nil {
			return "", false, err
		}
		old = merkle.Node{}
		if at := slices.IndexFunc(siblings, func(n merkle.Node) bool { return n.Name == part }); at >= 0 {
			old = siblings[at]
		}
		isDir := i < len(parts)-1
		in = in.with(dir, c.workspace.record.Ignores[dir])
		dir = tree.Join(dir, part)
		in.all = c.ignores(in, dir, isDir)
		op = Modified
		if old.Name == "" || old.Mode.IsDir() != isDir {
			op = Added
		}
		if op == Added && in.all {
			return "", false, nil
		}
	}
	return op, true, nil
}
