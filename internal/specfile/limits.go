package specfile

import (
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/sandbox/sandbox"
)

const (
	maxFile = 1 << 20
	// maxExpanded bounds a document's size when each value is counted as often as an alias repeats it.
	maxExpanded = 4 << 20
	// maxKeys bounds the keys of one mapping, since the YAML library compares every pair of keys.
	maxKeys = 4096
)

// checkSize refuses a document that is too large once its aliases are expanded. It must run before
// anything else that expands them.
func checkSize(root *yaml.Node) error {
	room := maxExpanded
	for pending := []*yaml.Node{root}; len(pending) > 0; {
		node := followAlias(pending[len(pending)-1])
		room -= len(node.Value) + len(node.Content)
		if room < 0 {
			return fmt.Errorf("%w: the file's aliases expand to more than %d MiB", sandbox.ErrLimit, maxExpanded>>20)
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

// followAlias returns the node that an alias stands for, or node itself if it is not an alias.
func followAlias(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// checkDistinct refuses a mapping with too many keys, or with a repeated key. It stops at the first repeat,
// where the YAML library would describe every pair of repeats.
func checkDistinct(mapping *yaml.Node) error {
	if len(mapping.Content) > 2*maxKeys {
		return fmt.Errorf("%w: line %d has more than %d keys", sandbox.ErrLimit, mapping.Line, maxKeys)
	}
	lines := map[string]int{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		key := followAlias(pair[0]).Value
		if first, isRepeat := lines[key]; isRepeat {
			return fmt.Errorf("line %d: the key %.60q is on line %d already", pair[0].Line, key, first)
		}
		lines[key] = pair[0].Line
	}
	return nil
}
