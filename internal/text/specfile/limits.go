package specfile

import (
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/sandbox/sandbox"
)

const (
	maxFile = 1 << 20
	// maxExpanded counts each value as often as an alias repeats it.
	maxExpanded = 4 << 20
	// maxKeys is for one mapping, in which the YAML library compares every pair.
	maxKeys = 4096
)

// checkSize comes before all else that follows aliases.
func checkSize(root *yaml.Node) error {
	room := maxExpanded
	for pending := []*yaml.Node{root}; len(pending) > 0; {
		node := resolve(pending[len(pending)-1])
		if room -= len(node.Value) + len(node.Content); room < 0 {
			return fmt.Errorf("%w: its aliases expand to more than %d MiB", sandbox.ErrLimit, maxExpanded>>20)
		}
		if node.Kind == yaml.MappingNode {
			if err := checkDistinct(node); err != nil {
				return err
			}
		}
		pending = append(pending[:len(pending)-1], node.Content...)
	}
	return nil
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// checkDistinct stops at the first repeat, where the YAML library would describe each pair of them.
func checkDistinct(mapping *yaml.Node) error {
	if len(mapping.Content) > 2*maxKeys {
		return fmt.Errorf("line %d: %w: more than %d keys", mapping.Line, sandbox.ErrLimit, maxKeys)
	}
	lines := map[string]int{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		key := resolve(pair[0]).Value
		if first, isRepeat := lines[key]; isRepeat {
			return fmt.Errorf("line %d: the key %.60q is on line %d already", pair[0].Line, key, first)
		}
		lines[key] = pair[0].Line
	}
	return nil
}
