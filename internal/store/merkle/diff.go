package merkle

import (
	"context"
	"reflect"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
)

// Diff reports each path at which two trees differ, with nil for the side that lacks the path. It reads no directory
// that is the same in both, and ignores the times of directories.
func (f Forest) Diff(ctx context.Context, old, current Node, report func(path string, old, current *Node)) error {
	return f.diff(ctx, ".", &old, &current, report)
}

// diff compares the nodes at path, either of which may be nil, and then everything below them.
func (f Forest) diff(ctx context.Context, path string, old, current *Node, report func(string, *Node, *Node)) error {
	if old == nil || current == nil || !reflect.DeepEqual(old.forComparison(), current.forComparison()) {
		report(path, old, current)
	}
	if orZero(old).List == orZero(current).List {
		return ctx.Err()
	}
	before, err := f.Children(orZero(old))
	if err != nil {
		return err
	}
	after, err := f.Children(orZero(current))
	if err != nil {
		return err
	}
	// Both lists are sorted, so each round takes the lowest name from the lists that have it.
	for len(before)+len(after) > 0 {
		var name string
		if len(after) == 0 || len(before) > 0 && before[0].Name < after[0].Name {
			name = before[0].Name
		} else {
			name = after[0].Name
		}
		var oldChild, currentChild *Node
		oldChild, before = cutFirst(before, name)
		currentChild, after = cutFirst(after, name)
		if err := f.diff(ctx, tree.Join(path, name), oldChild, currentChild, report); err != nil {
			return err
		}
	}
	return nil
}

// cutFirst splits off the first of nodes if it has the given name. Otherwise first is nil.
func cutFirst(nodes []Node, name string) (first *Node, rest []Node) {
	if len(nodes) == 0 || nodes[0].Name != name {
		return nil, nodes
	}
	return &nodes[0], nodes[1:]
}

func orZero(n *Node) Node {
	if n == nil {
		return Node{}
	}
	return *n
}

// forComparison returns n without the fields that Diff ignores: the inode, and a directory's time and contents.
func (n Node) forComparison() Node {
	n.Inode = 0
	if n.Mode.IsDir() {
		n.Seconds, n.Nanoseconds = 0, 0
		n.List = objects.Ref{}
		n.Below = Totals{}
	}
	return n
}
