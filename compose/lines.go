package compose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/sandbox/sandbox/internal/text/printable"
)

// compose-go keeps no positions, so this file finds them again, for messages.

// maxMerges bounds the search through anchors, which may refer to each other many times over.
const maxMerges = 1000

// A source is one of the project's files.
type source struct {
	name, text string
	documents  []*yaml.Node
}

// lineOf returns the line of a key in the last document that has it, or 0.
func (s source) lineOf(keys ...any) int {
	for _, document := range slices.Backward(s.documents) {
		if line := lineIn(document, keys); line > 0 {
			return line
		}
	}
	return 0
}

// lineIn returns the line of a key, or 0. A key that is a number picks an item of a list, if there are so many.
func lineIn(node *yaml.Node, keys []any) (line int) {
	for _, key := range keys {
		if index, isItem := key.(int); isItem {
			if node.Kind == yaml.SequenceNode && index < len(node.Content) {
				node = node.Content[index]
				line = node.Line
			}
			continue
		}
		var name *yaml.Node
		if name, node = findKey(node, fmt.Sprint(key)); name == nil {
			return 0
		}
		line = name.Line
	}
	return line
}

// findKey returns the nodes of a key and its value in a mapping, or in what that merges.
func findKey(mapping *yaml.Node, key string) (name, value *yaml.Node) {
	queue := []*yaml.Node{mapping}
	for i := 0; i < len(queue) && i < maxMerges; i++ { // the queue grows
		node := cmp.Or(queue[i].Alias, queue[i])
		if node.Kind == yaml.SequenceNode {
			queue = append(queue, node.Content...)
			continue
		}
		for pair := range slices.Chunk(node.Content, 2) {
			if pair[0].Value == key {
				return pair[0], pair[1]
			}
			if pair[0].Value == "<<" {
				queue = append(queue, pair[1])
			}
		}
	}
	return nil, nil
}

// where returns FILE:LINE: SERVICE: KEY for a key of a service. One that comes through `extends` gets the service's
// line.
func (r *reader) where(service string, keys ...any) string {
	for _, path := range [][]any{append([]any{"services", service}, keys...), {"services", service}} {
		for _, s := range slices.Backward(r.sources) {
			if line := s.lineOf(path...); line > 0 {
				return fmt.Sprintf("%s:%d: %s: %s", s.name, line, service, keys[0])
			}
		}
	}
	return fmt.Sprintf("%s: %s: %s", r.sources[0].name, service, keys[0])
}

// whereAtTop returns FILE:LINE: KEY for a key that is not a service's.
func (r *reader) whereAtTop(key string) string {
	for _, s := range r.sources {
		if line := s.lineOf(key); line > 0 {
			return printable.Line(fmt.Sprintf("%s:%d: %s", s.name, line, key))
		}
	}
	return key
}

// maxMessages bounds the refusals, and the sentences of what is left out.
const maxMessages = 100

// refuse notes why a key of a service cannot be obeyed.
func (r *reader) refuse(service string, why any, keys ...any) {
	if len(r.refusals) < maxMessages {
		sentence := fmt.Sprintf("%s is refused: %v", r.where(service, keys...), why)
		r.refusals = append(r.refusals, refusal(printable.Line(sentence)))
	}
}

type refusal string

func (e refusal) Error() string { return string(e) }
func (refusal) Unwrap() error   { return ErrRefused }

// leaveOut notes that a key of a service has no effect.
func (r *reader) leaveOut(service, why string, keys ...any) {
	if len(r.project.LeftOut) < maxMessages {
		sentence := strings.TrimSuffix(r.where(service, keys...)+" is left out: "+why, ": ")
		r.project.LeftOut = append(r.project.LeftOut, printable.Line(sentence))
	}
}
